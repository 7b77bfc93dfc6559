// The operations that change values and leave the geometry alone.
#include "op.h"

namespace feedline::vision {
namespace {

constexpr int kAttempts = 10;

Op adjust(const Spec& spec) {
  const auto colour = spec.one_of<Colour>(
      "name", {"brightness", "contrast", "saturation", "sharpness", "hue", "posterize", "solarize",
               "solarize_at", "solarize_add", "invert", "autocontrast", "equalize", "grey"});
  return [colour, amount = Amount(spec)](Steps& steps, Random random) {
    steps.list.emplace_back(Adjust{colour, amount.draw(random)});
  };
}

Op blur(const Spec& spec) {
  return [kernel = spec.size("kernel"), sigmas = spec.range("sigma")](Steps& steps, Random random) {
    steps.list.emplace_back(Blur{kernel, random.uniform(sigmas)});
  };
}

Op normalize(const Spec& spec) {
  const PerChannel mean{spec.numbers("mean")}, spread{spec.numbers("std")};
  return [=](Steps& steps, Random) { steps.list.emplace_back(Normalize{&mean, &spread}); };
}

// timm erases several patches, which then share the area.
Op erase(const Spec& spec) {
  const Range scale = spec.range("scale"), ratio = spec.range("ratio"),
              counts = spec.range("count");
  const auto noise = spec.one_of<Noise>("noise", {"none", "pixel", "channel"});
  const PerChannel value{spec.numbers("value")};
  return [=](Steps& steps, Random random) {
    const Size size = steps.size;
    const int count = static_cast<int>(random.uniform({counts.low, counts.high + 1}));
    for (int patch = 0; patch < count; ++patch)
      for (int attempt = 0; attempt < kAttempts; ++attempt) {
        const double area = random.uniform(scale) * size.width * size.height / count;
        const double shape = random.log_uniform(ratio);
        const double height = std::nearbyint(std::sqrt(area * shape));
        const double width = std::nearbyint(std::sqrt(area / shape));
        if (!(height < size.height && width < size.width)) continue;
        const Size part{static_cast<int>(width), static_cast<int>(height)};
        const int left = random.below(size.width - part.width + 1);
        const int top = random.below(size.height - part.height + 1);
        steps.list.emplace_back(
            Erase{{left, top, left + part.width, top + part.height}, &value, noise, random.next()});
        break;
      }
  };
}

Op always(Step step) {
  return [step](Steps& steps, Random) { steps.list.push_back(step); };
}

}  // namespace

Op make_colour_op(const std::string& kind, const Spec& spec) {
  if (kind == "adjust") return adjust(spec);
  if (kind == "blur") return blur(spec);
  if (kind == "normalize") return normalize(spec);
  if (kind == "erase") return erase(spec);
  if (kind == "to_float") return always(ToFloat{spec.flag("scale")});
  if (kind == "to_bytes") return always(ToBytes{spec.flag("scale")});
  if (kind == "set_channels") return always(SetChannels{spec.whole("count") == 1 ? 1 : 3});
  return {};
}

}  // namespace feedline::vision
