#include "warp.h"

#include <array>
#include <cmath>
#include <cstring>

#include "avx2.h"
#include "neon.h"
#include "pixels.h"

namespace feedline::vision {
namespace {

constexpr int kPointBits = 32;  // of the fraction, in source coordinates
constexpr int kPhaseBits = 10;  // of that fraction, which pick the weights
constexpr int kWeightBits = 14;
constexpr int kRowShift = 8;  // brings a row's sum into 16 bits
constexpr int kFinalShift = 2 * kWeightBits - kRowShift;
constexpr int kMargin = 2;
constexpr int64_t kOne = int64_t{1} << kPointBits;

// Calls `visit(x, y, source_x, source_y)` for each pixel of `out` whose centre maps into the
// source.
template <typename Visit>
void each_inside(Size source, Size out, const Matrix& m, Visit visit) {
  for (int axis : {0, 3})
    if (!(std::abs(m[axis]) * out.width + std::abs(m[axis + 1]) * out.height +
              std::abs(m[axis + 2]) <
          1 << 29))
      throw BadImage(
          "an affine map reaches too far outside of the image. Narrow its scale or shear");
  const auto fixed = [](double value) { return static_cast<int64_t>(std::llrint(value * kOne)); };
  const int64_t x_step = fixed(m[0]), y_step = fixed(m[3]);
  const uint64_t width = source.width * kOne, height = source.height * kOne;
  for (int y = 0; y < out.height; ++y) {
    int64_t across = fixed(m[0] * 0.5 + m[1] * (y + 0.5) + m[2]),
            down = fixed(m[3] * 0.5 + m[4] * (y + 0.5) + m[5]);
    for (ptrdiff_t x = 0; x < out.width; ++x, across += x_step, down += y_step)
      if (uint64_t(across) < width && uint64_t(down) < height) visit(x, y, across, down);
  }
}

// The weights of four neighbours, for a point `t` of the way from the second to the third.
std::array<double, 4> weights_at(Filter filter, double t) {
  if (filter == Filter::kBilinear) return {0, 1 - t, t, 0};
  return {t * (-1 + t * (2 - t)), 1 + t * t * (t - 2), t * (1 + t * (1 - t)), t * t * (t - 1)};
}

using Weights = std::array<int16_t, 4>;

const Weights* fixed_weights(Filter filter) {
  const auto table = [](Filter kind) {
    std::vector<Weights> all(1 << kPhaseBits);
    for (size_t phase = 0; phase < all.size(); ++phase) {
      const auto exact = weights_at(kind, double(phase) / all.size());
      for (int k : {0, 2, 3})
        all[phase][k] = static_cast<int16_t>(std::lrint(exact[k] * (1 << kWeightBits)));
      all[phase][1] =
          static_cast<int16_t>((1 << kWeightBits) - all[phase][0] - all[phase][2] - all[phase][3]);
    }
    return all;
  };
  static const auto bilinear = table(Filter::kBilinear), bicubic = table(Filter::kBicubic);
  return (filter == Filter::kBilinear ? bilinear : bicubic).data();
}

// A coordinate as the first of its four neighbours in the image with margins, and its fraction.
struct Place {
  int64_t shifted;

  explicit Place(int64_t coordinate)
      : shifted(coordinate + kOne / 2 + (kOne >> (kPhaseBits + 1))) {}
  ptrdiff_t first() const { return shifted >> kPointBits; }
  uint32_t phase() const { return static_cast<uint32_t>(shifted) >> (kPointBits - kPhaseBits); }
  double fraction() const {
    return static_cast<uint32_t>(shifted) / double(kOne) - 0.5 / (1 << kPhaseBits);
  }
};

// A packed copy whose edge pixels are repeated, so that sampling needs no bounds.
Image with_margins(const Image& source, Scratch& scratch, bool simd) {
  const Size size{source.width + 2 * kMargin, source.height + 2 * kMargin};
  const Image whole = packed_image(scratch, source.type, size, source.channels);
  copy(source, whole.cropped({kMargin, kMargin, size.width - kMargin, size.height - kMargin}),
       simd);
  const size_t pixel = source.channels * bytes_of(source.type),
               stride = whole.y_step * bytes_of(source.type);
  const auto repeat_ends = [](uint8_t* first, size_t count, size_t bytes) {
    uint8_t* last = first + (count - 1) * bytes;
    for (int i = 0; i < kMargin; ++i) {
      std::memcpy(first + i * bytes, first + kMargin * bytes, bytes);
      std::memcpy(last - i * bytes, last - kMargin * bytes, bytes);
    }
  };
  for (int y = kMargin; y < size.height - kMargin; ++y)
    repeat_ends(whole.data + y * stride, size.width, pixel);
  repeat_ends(whole.data, size.height, stride);
  return whole;
}

void sample_bytes(const uint8_t* in, ptrdiff_t stride, int channels, const Weights& across,
                  const Weights& down, uint8_t* out) {
  for (int c = 0; c < channels; ++c) {
    int32_t sum = 1 << (kFinalShift - 1);
    for (int row = 0; row < 4; ++row) {
      int32_t along = 0;
      for (int k = 0; k < 4; ++k) along += in[row * stride + k * channels + c] * across[k];
      sum += (along >> kRowShift) * down[row];
    }
    out[c] = static_cast<uint8_t>(std::clamp(sum >> kFinalShift, 0, 255));
  }
}

#ifdef FEEDLINE_AVX2
// The same for three channels. Each half of a register works on one row.
FEEDLINE_AVX2 inline void sample_rgb_simd(const uint8_t* in, ptrdiff_t stride,
                                          const Weights& across, const Weights& down,
                                          uint8_t* out) {
  const __m256i zero = _mm256_setzero_si256();
  const __m256i even = add_four_pixels(zero, two_rows(in, in + 2 * stride), across.data());
  const __m256i odd = add_four_pixels(zero, two_rows(in + stride, in + 3 * stride), across.data());
  const __m256i rows = _mm256_blend_epi16(_mm256_srai_epi32(even, kRowShift),
                                          _mm256_slli_epi32(odd, 16 - kRowShift), 0xAA);
  const __m256i halves = _mm256_madd_epi16(
      rows, _mm256_blend_epi32(weight_pair(&down[0]), weight_pair(&down[2]), 0xF0));
  const __m128i sums =
      _mm_add_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
  const __m128i levels =
      _mm_srai_epi32(_mm_add_epi32(sums, _mm_set1_epi32(1 << (kFinalShift - 1))), kFinalShift);
  const __m128i words = _mm_packs_epi32(levels, levels);
  const int32_t pixel = _mm_cvtsi128_si32(_mm_packus_epi16(words, words));
  std::memcpy(out, &pixel, 3);
}
#elif defined(FEEDLINE_NEON)
inline void sample_rgb_simd(const uint8_t* in, ptrdiff_t stride, const Weights& across,
                            const Weights& down, uint8_t* out) {
  const int16x4_t weights = vld1_s16(across.data());
  int32x4_t sum = vdupq_n_s32(1 << (kFinalShift - 1));
  for (int row = 0; row < 4; ++row) {
    const int32x4_t along = add_four_pixels(vdupq_n_s32(0), in + row * stride, weights);
    sum = vmlal_n_s16(sum, vshrn_n_s32(along, kRowShift), down[row]);
  }
  const uint32_t pixel = vget_lane_u32(vreinterpret_u32_u8(to_bytes<kFinalShift>(sum, sum)), 0);
  std::memcpy(out, &pixel, 3);
}
#endif

}  // namespace

void warp_nearest(const Image& source, const Image& out, const Matrix& matrix) {
  with_type(source.type, [&](auto zero) {
    using T = decltype(zero);
    for (int c = 0; c < out.channels; ++c)
      each_inside(source.size(), out.size(), matrix,
                  [in = source.plane(c), to = out.plane(c)](ptrdiff_t x, int y, int64_t across,
                                                            int64_t down) {
                    to.template row<T>(y)[x * to.x_step] =
                        in.template row<T>(down >> kPointBits)[(across >> kPointBits) * in.x_step];
                  });
  });
}

void warp_smooth(const Image& source, const Image& target, const Warp& warp, Scratch& spare,
                 bool simd) {
  const Image in = with_margins(source, spare, simd), out = target;
  const auto run = [size = source.size(), out, matrix = warp.source](auto sample) {
    each_inside(size, out.size(), matrix, [=](ptrdiff_t x, int y, int64_t across, int64_t down) {
      sample(x * out.channels, y, Place(across), Place(down));
    });
  };
  if (in.type != Type::kUint8)
    return run([&](ptrdiff_t at, int y, Place across, Place down) {
      const auto wx = weights_at(warp.filter, across.fraction()),
                 wy = weights_at(warp.filter, down.fraction());
      for (int c = 0; c < in.channels; ++c) {
        double sum = 0;
        for (int row = 0; row < 4; ++row)
          for (int k = 0; k < 4; ++k)
            sum += in.row<float>(down.first() + row, c)[(across.first() + k) * in.channels] *
                   wx[k] * wy[row];
        out.row<float>(y, c)[at] = static_cast<float>(sum);
      }
    });
  const Weights* weights = fixed_weights(warp.filter);
#if defined(FEEDLINE_AVX2) || defined(FEEDLINE_NEON)
  if (simd && in.channels == 3)
    return vectorised(simd, [=] {
      run([=](ptrdiff_t at, int y, Place across, Place down) {
        sample_rgb_simd(in.row<uint8_t>(down.first()) + 3 * across.first(), in.y_step,
                        weights[across.phase()], weights[down.phase()], out.row<uint8_t>(y) + at);
      });
    });
#endif
  run([=](ptrdiff_t at, int y, Place across, Place down) {
    sample_bytes(in.row<uint8_t>(down.first()) + in.channels * across.first(), in.y_step,
                 in.channels, weights[across.phase()], weights[down.phase()],
                 out.row<uint8_t>(y) + at);
  });
}

}  // namespace feedline::vision
