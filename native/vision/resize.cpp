#include "resize.h"

#include <array>
#include <cmath>
#include <cstring>

#include "avx2.h"
#include "neon.h"

namespace feedline::vision {
namespace {

constexpr int kBits = 14;
constexpr int kHalf = 1 << (kBits - 1);
constexpr int kRowsAtOnce = 4;

using ByteTaps = Taps<int16_t>;

inline uint8_t to_byte(int32_t sum) {
  return static_cast<uint8_t>(std::clamp(sum >> kBits, 0, 255));
}

// Mixes `count` rows into one, from byte `done` on.
void blend_rows(uint8_t* out, const uint8_t* in, ptrdiff_t stride, const int16_t* weights,
                int count, size_t done, size_t bytes) {
  constexpr size_t kRun = 64;
  for (; done < bytes; done += kRun) {
    const size_t size = std::min(kRun, bytes - done);
    int32_t sums[kRun];
    std::fill_n(sums, kRun, kHalf);
    for (int k = 0; k < count; ++k)
      for (size_t i = 0; i < size; ++i) sums[i] += in[k * stride + done + i] * weights[k];
    for (size_t i = 0; i < size; ++i) out[done + i] = to_byte(sums[i]);
  }
}

template <int kChannels>
void blend_columns(uint8_t* out, const uint8_t* in, ptrdiff_t step, const ByteTaps& taps) {
  for (size_t x = 0; x < taps.first.size(); ++x, out += step) {
    const uint8_t* pixel = in + step * (taps.first[x] - taps.low);
    const int16_t* weights = &taps.weights[x * taps.width];
    int32_t sums[kChannels];
    std::fill_n(sums, kChannels, kHalf);
    for (int k = 0; k < taps.count[x]; ++k)
      for (int c = 0; c < kChannels; ++c) sums[c] += pixel[step * k + c] * weights[k];
    for (int c = 0; c < kChannels; ++c) out[c] = to_byte(sums[c]);
  }
}

#ifdef FEEDLINE_AVX2
FEEDLINE_AVX2 inline __m256i narrowed(__m256i a, __m256i b) {
  return _mm256_packs_epi32(_mm256_srai_epi32(a, kBits), _mm256_srai_epi32(b, kBits));
}

// Returns how many bytes it has done.
FEEDLINE_AVX2 size_t blend_rows_simd(uint8_t* out, const uint8_t* in, ptrdiff_t stride,
                                     const int16_t* weights, int count, size_t bytes) {
  if (bytes < 32) return 0;
  const __m256i zero = _mm256_setzero_si256();
  for (size_t next = 0; next < bytes; next += 32) {
    const size_t at = std::min(next, bytes - 32);  // the last run overlaps the one before
    __m256i s0 = _mm256_set1_epi32(kHalf), s1 = s0, s2 = s0, s3 = s0;
    for (int k = 0; k < count; k += 2) {
      const uint8_t* row = in + k * stride + at;
      const __m256i a = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(row));
      const __m256i b =
          _mm256_loadu_si256(reinterpret_cast<const __m256i*>(k + 1 < count ? row + stride : row));
      const __m256i low = _mm256_unpacklo_epi8(a, b), high = _mm256_unpackhi_epi8(a, b);
      const __m256i pair = weight_pair(weights + k);
      s0 = multiply_add(s0, _mm256_unpacklo_epi8(low, zero), pair);
      s1 = multiply_add(s1, _mm256_unpackhi_epi8(low, zero), pair);
      s2 = multiply_add(s2, _mm256_unpacklo_epi8(high, zero), pair);
      s3 = multiply_add(s3, _mm256_unpackhi_epi8(high, zero), pair);
    }
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + at),
                        _mm256_packus_epi16(narrowed(s0, s1), narrowed(s2, s3)));
  }
  return bytes;
}

// Four rows at once, four taps at a time.
FEEDLINE_AVX2 void blend_columns_simd(std::array<uint8_t*, kRowsAtOnce> out, const uint8_t* in,
                                      size_t in_stride, const ByteTaps& taps) {
  const int *first = taps.first.data(), *count = taps.count.data(), low = taps.low;
  const int16_t* weights = taps.weights.data();
  const size_t size = taps.first.size(), width = taps.width;
  for (size_t x = 0; x < size; ++x, weights += width) {
    const uint8_t* pixel = in + 3 * (first[x] - low);
    __m256i even = _mm256_set1_epi32(kHalf), odd = even;
    for (int k = 0; k < count[x]; k += 4, pixel += 12) {
      const __m256i a = two_rows(pixel, pixel + 2 * in_stride);
      const __m256i b = two_rows(pixel + in_stride, pixel + 3 * in_stride);
      even = add_four_pixels(even, a, weights + k), odd = add_four_pixels(odd, b, weights + k);
    }
    const __m256i words = narrowed(even, odd), bytes = _mm256_packus_epi16(words, words);
    const int64_t top = _mm256_extract_epi64(bytes, 0), bottom = _mm256_extract_epi64(bytes, 2);
    const int32_t rows[] = {int32_t(top), int32_t(top >> 32), int32_t(bottom),
                            int32_t(bottom >> 32)};
    for (int row = 0; row < kRowsAtOnce; ++row) std::memcpy(out[row] + 3 * x, rows + row, 4);
  }
}
#elif defined(FEEDLINE_NEON)
size_t blend_rows_simd(uint8_t* out, const uint8_t* in, ptrdiff_t stride, const int16_t* weights,
                       int count, size_t bytes) {
  if (bytes < 16) return 0;
  for (size_t next = 0; next < bytes; next += 16) {
    const size_t at = std::min(next, bytes - 16);
    int32x4_t s0 = vdupq_n_s32(kHalf), s1 = s0, s2 = s0, s3 = s0;
    for (int k = 0; k < count; ++k) {
      const uint8x16_t row = vld1q_u8(in + k * stride + at);
      const int16x8_t low = vreinterpretq_s16_u16(vmovl_u8(vget_low_u8(row)));
      const int16x8_t high = vreinterpretq_s16_u16(vmovl_high_u8(row));
      s0 = vmlal_n_s16(s0, vget_low_s16(low), weights[k]);
      s1 = vmlal_high_n_s16(s1, low, weights[k]);
      s2 = vmlal_n_s16(s2, vget_low_s16(high), weights[k]);
      s3 = vmlal_high_n_s16(s3, high, weights[k]);
    }
    vst1q_u8(out + at, vcombine_u8(to_bytes<kBits>(s0, s1), to_bytes<kBits>(s2, s3)));
  }
  return bytes;
}

void blend_columns_simd(std::array<uint8_t*, kRowsAtOnce> out, const uint8_t* in, size_t in_stride,
                        const ByteTaps& taps) {
  const int *first = taps.first.data(), *count = taps.count.data(), low = taps.low;
  const int16_t* weights = taps.weights.data();
  const size_t size = taps.first.size(), width = taps.width;
  for (size_t x = 0; x < size; ++x, weights += width) {
    const uint8_t* pixel = in + 3 * (first[x] - low);
    int32x4_t s0 = vdupq_n_s32(kHalf), s1 = s0, s2 = s0, s3 = s0;
    for (int k = 0; k < count[x]; k += 4, pixel += 12) {
      const int16x4_t four = vld1_s16(weights + k);
      s0 = add_four_pixels(s0, pixel, four);
      s1 = add_four_pixels(s1, pixel + in_stride, four);
      s2 = add_four_pixels(s2, pixel + 2 * in_stride, four);
      s3 = add_four_pixels(s3, pixel + 3 * in_stride, four);
    }
    uint8_t rows[4 * kRowsAtOnce];
    vst1q_u8(rows, vcombine_u8(to_bytes<kBits>(s0, s1), to_bytes<kBits>(s2, s3)));
    for (int row = 0; row < kRowsAtOnce; ++row) std::memcpy(out[row] + 3 * x, rows + 4 * row, 4);
  }
}
#endif

// The filter's weight at a distance from its centre.
double filter_weight(const Resize& resize, double distance) {
  if (resize.filter == Filter::kBilinear) return std::max(1 - distance, 1e-9);
  const double a = resize.antialias ? -0.5 : -0.75;  // Pillow's and PyTorch's
  if (distance < 1) return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
  return distance < 2 ? (((distance - 5) * distance + 8) * distance - 4) * a : 0;
}

}  // namespace

template <typename Weight>
void Taps<Weight>::compute(const Span& span, const Resize& resize, int shrink) {
  const int out = span.length, least = span.low / shrink, most = (span.high + shrink - 1) / shrink;
  const double step = (span.to - span.from) / shrink / out, origin = span.from / shrink;
  const double stretch = resize.antialias ? std::max(step, 1.0) : 1, slope = 1 / stretch;
  const double reach = resize.filter == Filter::kBicubic ? 2 * stretch : stretch;
  width = (static_cast<int>(2 * reach) + 2 + 3) / 4 * 4;
  first.resize(out), count.resize(out);
  weights.assign(static_cast<size_t>(out) * width, 0);
  std::vector<double> exact(width);
  low = most, high = least;
  for (int i = 0; i < out; ++i) {
    const double centre = origin + ((span.reversed ? out - 1 - i : i) + 0.5) * step;
    const int begin = std::clamp(static_cast<int>(centre - reach + 0.5), least, most - 1);
    const int end = std::clamp(static_cast<int>(centre + reach + 0.5), begin + 1, most);
    double total = 0, sum = 0;
    for (int at = begin; at < end; ++at)
      total += exact[at - begin] = filter_weight(resize, std::abs(at + 0.5 - centre) * slope);
    Weight* weight = &weights[static_cast<size_t>(i) * width];
    if constexpr (std::is_floating_point_v<Weight>) {
      for (int k = 0; k < end - begin; ++k) weight[k] = static_cast<Weight>(exact[k] / total);
    } else {
      // Rounding the running sum makes the weights add up exactly, however many there are.
      const double unit = (1 << kBits) / total;
      for (int k = 0, given = 0; k < end - begin; ++k) {
        const double wanted = (sum += exact[k]) * unit;
        const int due = static_cast<int>(wanted + (wanted < 0 ? -0.5 : 0.5));
        weight[k] = static_cast<Weight>(due - std::exchange(given, due));
      }
    }
    first[i] = begin, count[i] = end - begin;
    low = std::min(low, begin), high = std::max(high, end);
  }
}

Rect Resizer::plan(const View& view, int shrink, Type type) {
  const auto compute = [&](auto& x, auto& y) {
    x.compute(view.x, *view.resize, shrink);
    y.compute(view.y, *view.resize, shrink);
    return Rect{x.low, y.low, x.high, y.high};
  };
  return type == Type::kUint8 ? compute(x_, y_) : compute(float_x_, float_y_);
}

void Resizer::run(const Image& source, const Image& out) {
  source.type == Type::kUint8 ? run_bytes(source, out) : run_floats(source, out);
}

void Resizer::run_bytes(const Image& source, const Image& out) {
  const int channels = source.channels;
  const size_t bytes = static_cast<size_t>(channels) * source.width, stride = bytes + kSlack;
  blended_.resize(kRowsAtOnce * stride), unused_row_.resize(out.y_step);
  for (int top = 0; top < out.height; top += kRowsAtOnce) {
    const int rows = std::min(kRowsAtOnce, out.height - top);
    std::array<uint8_t*, kRowsAtOnce> results;
    results.fill(unused_row_.data());
    for (int row = 0, y = top; row < rows; ++row, ++y) {
      const uint8_t* in = source.row<uint8_t>(y_.first[y] - y_.low);
      const int16_t* weights = &y_.weights[static_cast<size_t>(y) * y_.width];
      size_t done = 0;
#if defined(FEEDLINE_AVX2) || defined(FEEDLINE_NEON)
      if (simd_)
        done = blend_rows_simd(&blended_[row * stride], in, source.y_step, weights, y_.count[y],
                               bytes);
#endif
      blend_rows(&blended_[row * stride], in, source.y_step, weights, y_.count[y], done, bytes);
      results[row] = out.row<uint8_t>(y);
    }
#if defined(FEEDLINE_AVX2) || defined(FEEDLINE_NEON)
    if (simd_ && channels == 3) {
      blend_columns_simd(results, blended_.data(), stride, x_);
      continue;
    }
#endif
    for (int row = 0; row < rows; ++row)
      if (channels == 3)
        blend_columns<3>(results[row], &blended_[row * stride], 3, x_);
      else
        for (int c = 0; c < channels; ++c)
          blend_columns<1>(results[row] + c, &blended_[row * stride + c], channels, x_);
  }
}

void Resizer::run_floats(const Image& source, const Image& out) {
  const size_t channels = source.channels, items = channels * source.width;
  const Taps<float>&across = float_x_, &down = float_y_;
  std::vector<float> blended(items);
  for (size_t y = 0; y < down.first.size(); ++y) {
    std::fill(blended.begin(), blended.end(), 0.0f);
    for (int k = 0; k < down.count[y]; ++k) {
      const float *in = source.row<float>(down.first[y] - down.low + k),
                  weight = down.weights[y * down.width + k];
      for (size_t i = 0; i < items; ++i) blended[i] += in[i] * weight;
    }
    float* result = out.row<float>(y);
    for (size_t x = 0; x < across.first.size(); ++x)
      for (size_t c = 0; c < channels; ++c) {
        const float* pixel = &blended[channels * (across.first[x] - across.low) + c];
        float sum = 0;
        for (int k = 0; k < across.count[x]; ++k)
          sum += pixel[channels * k] * across.weights[x * across.width + k];
        *result++ = sum;
      }
  }
}

}  // namespace feedline::vision
