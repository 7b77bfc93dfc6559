#include "pixels.h"

#include <cmath>
#include <cstring>

#include "../hash.h"
#include "simd.h"

namespace feedline::vision {
namespace {

// Constant steps let the compiler vectorise. `kStep` is 0 where the steps are only known later.
template <int kStep, typename From, typename To, typename Map>
void convert_row(const From* __restrict in, ptrdiff_t in_step, To* __restrict out,
                 ptrdiff_t out_step, ptrdiff_t width, Map map) {
  for (ptrdiff_t x = 0; x < width; ++x)
    out[kStep ? x : x * out_step] = map(in[x * (kStep ? kStep : in_step)]);
}

template <typename From, typename To, typename Map>
void split_row(const From* __restrict in, To* __restrict red, To* __restrict green,
               To* __restrict blue, ptrdiff_t width, Map r, Map g, Map b) {
  for (ptrdiff_t x = 0; x < width; ++x)
    red[x] = r(in[3 * x]), green[x] = g(in[3 * x + 1]), blue[x] = b(in[3 * x + 2]);
}

template <typename From, typename To, typename Map>
void join_row(const From* __restrict red, const From* __restrict green, const From* __restrict blue,
              To* __restrict out, ptrdiff_t width, Map r, Map g, Map b) {
  for (ptrdiff_t x = 0; x < width; ++x)
    out[3 * x] = r(red[x]), out[3 * x + 1] = g(green[x]), out[3 * x + 2] = b(blue[x]);
}

// `map_of(channel)` gives the function from that channel's values to the results.
template <typename From, typename To, typename MapOf>
void convert(const Image in, const Image out, bool simd, MapOf map_of) {
  vectorised(simd, [=] {
    if (in.channels == 3 &&
        (in.is_packed() ? out.is_planar() : in.is_planar() && out.is_packed())) {
      const auto r = map_of(0), g = map_of(1), b = map_of(2);
      for (int y = 0; y < in.height; ++y)
        if (in.is_packed())
          split_row(in.row<From>(y), out.row<To>(y, 0), out.row<To>(y, 1), out.row<To>(y, 2),
                    in.width, r, g, b);
        else
          join_row(in.row<From>(y, 0), in.row<From>(y, 1), in.row<From>(y, 2), out.row<To>(y),
                   in.width, r, g, b);
      return;
    }
    for (int c = 0; c < in.channels; ++c) {
      const auto map = map_of(c);
      for (int y = 0; y < in.height; ++y) {
        const From* from = in.row<From>(y, c);
        if (out.is_planar() && in.x_step == 1)
          convert_row<1>(from, 0, out.row<To>(y, c), 0, in.width, map);
        else if (out.is_planar() && in.x_step == -1)
          convert_row<-1>(from, 0, out.row<To>(y, c), 0, in.width, map);
        else
          convert_row<0>(from, in.x_step, out.row<To>(y, c), out.x_step, in.width, map);
      }
    }
  });
}

// The normal distribution at evenly spaced probabilities, since a lookup is ten times as fast as a
// draw.
constexpr int kNoiseBits = 12;
const std::vector<float>& normal_quantiles() {
  static const std::vector<float> quantiles = [] {
    std::vector<float> found(1 << kNoiseBits);
    double x = 0;
    for (size_t half = found.size() / 2, i = 0; i < half; ++i) {
      for (int round = 0; round < 8; ++round)  // Newton's method, from the quantile before
        x -= (std::erf(x / std::sqrt(2.0)) - (i + 0.5) / half) /
             (0.7978845608028654 * std::exp(-x * x / 2));
      found[half + i] = static_cast<float>(x), found[half - 1 - i] = static_cast<float>(-x);
    }
    return found;
  }();
  return quantiles;
}

template <typename T, typename Next>
void set_each(const Image plane, Next next) {
  for (int y = 0; y < plane.height; ++y) {
    T* row = plane.row<T>(y);
    for (ptrdiff_t x = 0; x < plane.width; ++x) row[x * plane.x_step] = next();
  }
}

}  // namespace

void copy(const Image& source, const Image& out, bool simd) {
  with_type(source.type, [&](auto zero) {
    using T = decltype(zero);
    if (source.is_packed() && out.is_packed())
      for (int y = 0; y < out.height; ++y)
        std::memcpy(out.row<T>(y), source.row<T>(y), sizeof(T) * out.width * out.channels);
    else
      convert<T, T>(source, out, simd, [](int) { return [](T value) { return value; }; });
  });
}

void copy_as_floats(const Image& source, const Image& out, const PerChannel& scale,
                    const PerChannel& offset, bool simd) {
  const auto map_of = [&](int c) {
    return [a = float(scale[c]), b = float(offset[c])](auto value) { return value * a + b; };
  };
  if (source.type == Type::kUint8) return convert<uint8_t, float>(source, out, simd, map_of);
  if (source.type == Type::kUint16) return convert<uint16_t, float>(source, out, simd, map_of);
  convert<float, float>(source, out, simd, map_of);
}

void copy_as_levels(const Image& source, const Image& out, float scale, bool simd) {
  const auto round_to = [&](auto zero) {
    using T = decltype(zero);
    convert<float, T>(source, out, simd,
                      [=](int) { return [=](float value) { return level_as<T>(value * scale); }; });
  };
  out.type == Type::kUint8 ? round_to(uint8_t{}) : round_to(uint16_t{});
}

void copy_through(const Image& source, const Image& out, const void* tables) {
  with_type(out.type, [&](auto zero) {
    using T = decltype(zero);
    convert<uint8_t, T>(source, out, false, [tables](int c) {
      return
          [table = static_cast<const T*>(tables) + 256 * c](uint8_t level) { return table[level]; };
    });
  });
}

void remap(const Image& source, const Image& out, const std::vector<int>& xs,
           const std::vector<int>& ys) {
  with_type(source.type, [&](auto zero) {
    using T = decltype(zero);
    const ptrdiff_t step = source.x_step, width = out.width;
    const int* columns = xs.data();
    for (int c = 0; c < out.channels; ++c)
      for (int y = 0; y < out.height; ++y) {
        const T* in = source.row<T>(ys[y], c);
        T* result = out.row<T>(y, c);
        if (y && ys[y] == ys[y - 1])
          std::copy_n(out.row<T>(y - 1, c), width, result);
        else
          for (ptrdiff_t x = 0; x < width; ++x) result[x] = in[columns[x] * step];
      }
  });
}

void fill(const Image& image, const PerChannel& value, bool is_mask) {
  value.require(image.channels, "fill");
  with_type(image.type, [&](auto zero) {
    using T = decltype(zero);
    const auto item = [&](int c) { return is_mask ? id_as<T>(value[c]) : level_as<T>(value[c]); };
    for (int y = 0; y < image.height; ++y)
      if (y && image.is_packed())
        std::copy_n(image.row<T>(0), image.x_step * image.width, image.row<T>(y));
      else
        for (int c = 0; c < image.channels; ++c)
          if (image.is_planar())
            std::fill_n(image.row<T>(y, c), image.width, item(c));
          else
            set_each<T>(image.plane(c).cropped({0, y, image.width, y + 1}),
                        [level = item(c)] { return level; });
  });
}

void erase(const Image& image, const Erase& patch) {
  const Image part = image.cropped(patch.rect);
  patch.value->require(image.channels, "RandomErasing's value");
  if (patch.noise == Noise::kNone) return fill(part, *patch.value, false);
  const float* quantiles = normal_quantiles().data();
  with_type(image.type, [&](auto zero) {
    using T = decltype(zero);
    for (int c = 0; c < image.channels; ++c)
      set_each<T>(part.plane(c), [quantiles, key = word(patch.key, c), count = uint64_t{0},
                                  stride = uint64_t{patch.noise == Noise::kPerPixel}]() mutable {
        return level_as<T>(quantiles[word(key, count += stride) >> (64 - kNoiseBits)]);
      });
  });
}

}  // namespace feedline::vision
