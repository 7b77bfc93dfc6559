// The operations that move pixels. Their sizes and distributions are torchvision's.
#include <optional>

#include "op.h"

namespace feedline::vision {
namespace {

constexpr int kAttempts = 10;
const Fill kBlack{{{0}}, {{0}}};

double radians(double degrees) { return degrees * kPi / 180; }

Rect placed(int left, int top, Size size) {
  return {left, top, left + size.width, top + size.height};
}

// The filter of an operation that resizes. timm may pick one for each image.
struct Resampling {
  std::optional<Filter> filter;
  bool antialias;

  explicit Resampling(const Spec& spec) : antialias(spec.flag("antialias")) {
    if (spec.text("interpolation") != "random") filter = spec.filter();
  }

  Filter draw(Random& random) const {
    return filter ? *filter : random.below(2) ? Filter::kBicubic : Filter::kBilinear;
  }

  void resize(Steps& steps, Random& random, double width, double height) const {
    steps.resize(std::floor(width), std::floor(height), draw(random), antialias);
  }
};

Rect random_area(Size size, Range scale, Range ratio, Random& random) {
  const uint64_t across = random.next(), down = random.next();
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const double area = random.uniform(scale) * size.width * size.height,
                 shape = random.log_uniform(ratio);
    const double width = std::nearbyint(std::sqrt(area * shape));
    const double height = std::nearbyint(std::sqrt(area / shape));
    if (!(width >= 1 && width <= size.width && height >= 1 && height <= size.height)) continue;
    const Size part{static_cast<int>(width), static_cast<int>(height)};
    return placed(static_cast<int>(across % (size.width - part.width + 1)),
                  static_cast<int>(down % (size.height - part.height + 1)), part);
  }
  const auto side = [](double length, int most) {
    return static_cast<int>(std::clamp<double>(std::nearbyint(length), 1, most));
  };
  const Size part{side(size.height * ratio.high, size.width),
                  side(size.width / ratio.low, size.height)};
  return placed((size.width - part.width) / 2, (size.height - part.height) / 2, part);
}

void crop_centre(Steps& steps, Size size) {
  const auto start = [](int whole, int part) {
    return part > whole ? -((part - whole) / 2)
                        : static_cast<int>(std::nearbyint((whole - part) / 2.0));
  };
  const Rect rect =
      placed(start(steps.size.width, size.width), start(steps.size.height, size.height), size);
  steps.crop(rect, Border::kConstant, &kBlack);
}

// `vision.decode`, whose crop and flip share one run of words.
Op short_form(const Spec& spec) {
  enum class Part { kWhole, kCentre, kRandom };
  const auto part = spec.one_of<Part>("crop", {"whole", "center", "random"});
  const auto size = spec.has("size") ? std::optional(spec.size("size")) : std::nullopt;
  const Range scale = spec.range("scale"), ratio = spec.range("ratio");
  const int64_t short_side = spec.whole("resize");
  const bool flips = spec.flag("flip");
  return [=](Steps& steps, Random random) {
    const bool is_flipped = random.next() >> 63 && flips;
    if (size && part == Part::kCentre) {
      const int64_t width = steps.size.width, height = steps.size.height;
      const int64_t to_width = short_side ? short_side : size->width;
      const int64_t to_height = short_side ? short_side : size->height;
      const bool by_width = to_width * height >= to_height * width;
      steps.resize(
          std::max<int64_t>(by_width ? to_width : to_height * width / height, size->width),
          std::max<int64_t>(by_width ? to_width * height / width : to_height, size->height),
          Filter::kBilinear, true);
      crop_centre(steps, *size);
    } else if (size) {
      if (part == Part::kRandom) steps.crop(random_area(steps.size, scale, ratio, random));
      steps.resize(size->width, size->height, Filter::kBilinear, true);
    }
    if (is_flipped) steps.list.emplace_back(Flip{true});
  };
}

Op resize(const Spec& spec) {
  const Resampling resampling(spec);
  if (spec.has("size"))
    return [=, size = spec.size("size")](Steps& steps, Random random) {
      resampling.resize(steps, random, size.width, size.height);
    };
  // Either may be 0, for none.
  const double side = spec.number("side"), most = spec.number("max_size");
  return [=](Steps& steps, Random random) {
    const bool is_wide = steps.size.width > steps.size.height;
    double shorter = is_wide ? steps.size.height : steps.size.width;
    double longer = is_wide ? steps.size.width : steps.size.height;
    if (side) longer = std::floor(side * longer / shorter), shorter = side;
    if (most && (!side || longer > most)) shorter = most * shorter / longer, longer = most;
    resampling.resize(steps, random, is_wide ? longer : shorter, is_wide ? shorter : longer);
  };
}

Op random_resized_crop(const Spec& spec) {
  const Resampling resampling(spec);
  const Range scale = spec.range("scale"), ratio = spec.range("ratio");
  return [=, size = spec.size("size")](Steps& steps, Random random) {
    steps.crop(random_area(steps.size, scale, ratio, random));
    resampling.resize(steps, random, size.width, size.height);
  };
}

Op scale_jitter(const Spec& spec) {
  const Resampling resampling(spec);
  const Range target = spec.range("target_size"), scales = spec.range("scale_range");
  return [=](Steps& steps, Random random) {
    const auto [width, height] = steps.size;
    // torchvision reads the target as (width, height).
    const double factor =
        std::min(target.high / height, target.low / width) * random.uniform(scales);
    resampling.resize(steps, random, width * factor, height * factor);
  };
}

Op random_shortest_size(const Spec& spec) {
  const Resampling resampling(spec);
  const double most = spec.number("max_size");
  return [=, sides = spec.numbers("min_size")](Steps& steps, Random random) {
    const auto [width, height] = steps.size;
    double factor = sides[random.below(sides.size())] / std::min(width, height);
    if (most) factor = std::min(factor, most / std::max(width, height));
    resampling.resize(steps, random, width * factor, height * factor);
  };
}

// Without a size it only pads.
Op random_crop(const Spec& spec) {
  const auto size = spec.has("size") ? std::optional(spec.size("size")) : std::nullopt;
  const auto border =
      spec.one_of<Border>("padding_mode", {"constant", "edge", "reflect", "symmetric"});
  const bool pads_if_needed = spec.flag("pad_if_needed");
  return [=, padding = spec.numbers("padding", 4), fill = spec.fill()](Steps& steps,
                                                                       Random random) {
    const Rect padded{-static_cast<int>(padding[0]), -static_cast<int>(padding[1]),
                      steps.size.width + static_cast<int>(padding[2]),
                      steps.size.height + static_cast<int>(padding[3])};
    if (!size) return steps.crop(padded, border, &fill);
    const Size room = padded.size();
    if (!pads_if_needed && (room.width < size->width || room.height < size->height))
      throw BadImage("RandomCrop wants " + std::to_string(size->width) + " x " +
                     std::to_string(size->height) + " pixels, but the image has " +
                     std::to_string(room.width) + " x " + std::to_string(room.height) +
                     ". Give it pad_if_needed=True, or resize first");
    const auto start = [&](int spare) {
      return std::min(spare, 0) + random.below(std::abs(spare) + 1);
    };
    const int left = padded.left + start(room.width - size->width);
    steps.crop(placed(left, padded.top + start(room.height - size->height), *size), border, &fill);
  };
}

// What the operations that warp have in common.
struct Warping {
  Resampling resampling;
  Fill fill;
  std::optional<Range> centre;

  explicit Warping(const Spec& spec) : resampling(spec), fill(spec.fill()) {
    if (spec.has("center")) centre = spec.range("center");
  }

  // `source` acts about the centre, on the result moved back by (right, down).
  Matrix about_centre(Size size, Matrix source, double right, double down) const {
    const auto [x, y] = centre.value_or(Range{size.width / 2.0, size.height / 2.0});
    source[2] = x - source[0] * (x + right) - source[1] * (y + down);
    source[5] = y - source[3] * (x + right) - source[4] * (y + down);
    return source;
  }

  void warp(Steps& steps, Random& random, const Matrix& source, Size size) const {
    steps.warp(source, size, resampling.draw(random), &fill);
  }

  // Anticlockwise. The sines are rounded so that right angles are exact.
  void rotate(Steps& steps, Random& random, double degrees, bool expands) const {
    const auto rounded = [](double value) { return std::nearbyint(value * 1e15) / 1e15; };
    const double cosine = rounded(std::cos(radians(degrees))),
                 sine = rounded(std::sin(radians(degrees)));
    Matrix m = about_centre(steps.size, {cosine, -sine, 0, sine, cosine, 0}, 0, 0);
    Size size = steps.size;
    if (expands) {
      const auto extent = [&](const double* row) {
        const double across = row[0] * size.width, down = row[1] * size.height;
        return std::ceil(row[2] + std::max(across, 0.0) + std::max(down, 0.0)) -
               std::floor(row[2] + std::min(across, 0.0) + std::min(down, 0.0));
      };
      const Size grown =
          cosine == 0 ? Size{size.height, size.width} : checked_size(extent(&m[0]), extent(&m[3]));
      m = about_centre(size, m, (grown.width - size.width) / 2.0,
                       (grown.height - size.height) / 2.0);
      size = grown;
    }
    warp(steps, random, m, size);
  }
};

Op random_affine(const Spec& spec) {
  const Range degrees = spec.range("degrees"), shift = spec.range("translate"),
              scales = spec.range("scale");
  const Range shears_x = spec.range("shear_x"), shears_y = spec.range("shear_y");
  return [=, warping = Warping(spec)](Steps& steps, Random random) {
    const auto moved = [&](double most) { return std::nearbyint(random.uniform({-most, most})); };
    const double angle = radians(random.uniform(degrees));
    const double right = moved(shift.low * steps.size.width),
                 down = moved(shift.high * steps.size.height);
    const double scale = random.uniform(scales);
    const double lean = std::tan(radians(random.uniform(shears_x))),
                 rise = radians(random.uniform(shears_y));
    // The rotation after both shears has a determinant of 1, so its inverse is its adjugate.
    const double a = std::cos(angle - rise) / std::cos(rise),
                 c = std::sin(angle - rise) / std::cos(rise);
    const double b = -a * lean - std::sin(angle), d = -c * lean + std::cos(angle);
    const Matrix source{d / scale, -b / scale, 0, -c / scale, a / scale, 0};
    warping.warp(steps, random, warping.about_centre(steps.size, source, right, down), steps.size);
  };
}

// RandomRotation, and the moves of RandAugment and its like.
Op move(const Spec& spec) {
  enum class Move { kRotate, kShearX, kShearY, kTranslateX, kTranslateY };
  const auto move =
      spec.one_of<Move>("name", {"rotate", "shear_x", "shear_y", "translate_x", "translate_y"});
  const bool is_relative = spec.flag("relative"), expands = spec.flag("expand");
  return [=, warping = Warping(spec), amount = Amount(spec)](Steps& steps, Random random) {
    const int side = move == Move::kTranslateX ? steps.size.width : steps.size.height;
    const double by = amount.draw(random, is_relative ? side : 1);
    if (move == Move::kRotate) return warping.rotate(steps, random, by, expands);
    Matrix source{1, 0, 0, 0, 1, 0};
    if (move == Move::kShearX) source[1] = by;
    if (move == Move::kShearY) source[3] = by;
    if (move == Move::kTranslateX) source[2] = by;
    if (move == Move::kTranslateY) source[5] = by;
    warping.warp(steps, random, source, steps.size);
  };
}

}  // namespace

Op make_geometry_op(const std::string& kind, const Spec& spec) {
  if (kind == "short_form") return short_form(spec);
  if (kind == "resize") return resize(spec);
  if (kind == "random_resized_crop") return random_resized_crop(spec);
  if (kind == "scale_jitter") return scale_jitter(spec);
  if (kind == "random_shortest_size") return random_shortest_size(spec);
  if (kind == "random_crop") return random_crop(spec);
  if (kind == "random_affine") return random_affine(spec);
  if (kind == "move") return move(spec);
  if (kind == "center_crop")
    return [size = spec.size("size")](Steps& steps, Random) { crop_centre(steps, size); };
  if (kind == "flip")
    return [flip = Flip{spec.flag("horizontal")}](Steps& steps, Random) {
      steps.list.emplace_back(flip);
    };
  if (kind == "drop_small_boxes")
    return [drop = DropSmallBoxes{spec.number("side"), spec.number("area")}](Steps& steps, Random) {
      steps.list.emplace_back(drop);
    };
  return {};
}

}  // namespace feedline::vision
