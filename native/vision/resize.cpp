#include "resize.h"

#include <cstring>

#if defined(__GNUC__) && defined(__x86_64__)
#include <immintrin.h>
#define FEEDLINE_AVX2 __attribute__((target("avx2")))
#endif

namespace feedline::vision {
namespace {

constexpr int kBits = 14;
constexpr int kHalf = 1 << (kBits - 1);
constexpr int kRowsAtOnce = 4;
constexpr size_t kSlack = 32;  // bytes that vector code may touch past a row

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
    for (size_t i = 0; i < size; ++i) out[done + i] = static_cast<uint8_t>(sums[i] >> kBits);
  }
}

void blend_columns(uint8_t* out, const uint8_t* in, const Taps& taps) {
  for (size_t x = 0; x < taps.first.size(); ++x) {
    const uint8_t* pixel = in + 3 * (taps.first[x] - taps.low);
    const int16_t* weights = &taps.weights[x * taps.width];
    int32_t sums[3] = {kHalf, kHalf, kHalf};
    for (int k = 0; k < taps.count[x]; ++k)
      for (int c = 0; c < 3; ++c) sums[c] += pixel[3 * k + c] * weights[k];
    for (int c = 0; c < 3; ++c) *out++ = static_cast<uint8_t>(sums[c] >> kBits);
  }
}

#ifdef FEEDLINE_AVX2
FEEDLINE_AVX2 inline __m256i weight_pair(const int16_t* weights) {
  int32_t pair;
  std::memcpy(&pair, weights, sizeof pair);
  return _mm256_set1_epi32(pair);
}

FEEDLINE_AVX2 inline __m256i narrowed(__m256i a, __m256i b) {
  return _mm256_packs_epi32(_mm256_srai_epi32(a, kBits), _mm256_srai_epi32(b, kBits));
}

FEEDLINE_AVX2 inline __m256i multiply_add(__m256i sum, __m256i values, __m256i weights) {
  return _mm256_add_epi32(sum, _mm256_madd_epi16(values, weights));
}

// Returns how many bytes it has done.
FEEDLINE_AVX2 size_t blend_rows_avx2(uint8_t* out, const uint8_t* in, ptrdiff_t stride,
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

FEEDLINE_AVX2 inline __m256i two_rows(const uint8_t* low, const uint8_t* high) {
  return _mm256_inserti128_si256(
      _mm256_castsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(low))),
      _mm_loadu_si128(reinterpret_cast<const __m128i*>(high)), 1);
}

// Four rows at once, four taps at a time.
FEEDLINE_AVX2 void blend_columns_avx2(uint8_t* out, size_t out_stride, const uint8_t* in,
                                      size_t in_stride, const Taps& taps) {
  const __m256i near = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1));
  const __m256i far = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1));
  const int *first = taps.first.data(), *count = taps.count.data(), low = taps.low;
  const int16_t* weights = taps.weights.data();
  const size_t size = taps.first.size(), width = taps.width;
  for (size_t x = 0; x < size; ++x, out += 3, weights += width) {
    const uint8_t* pixel = in + 3 * (first[x] - low);
    __m256i even = _mm256_set1_epi32(kHalf), odd = even;
    for (int k = 0; k < count[x]; k += 4, pixel += 12) {
      const __m256i a = two_rows(pixel, pixel + 2 * in_stride);
      const __m256i b = two_rows(pixel + in_stride, pixel + 3 * in_stride);
      const __m256i w0 = weight_pair(weights + k), w1 = weight_pair(weights + k + 2);
      even = multiply_add(even, _mm256_shuffle_epi8(a, near), w0);
      odd = multiply_add(odd, _mm256_shuffle_epi8(b, near), w0);
      even = multiply_add(even, _mm256_shuffle_epi8(a, far), w1);
      odd = multiply_add(odd, _mm256_shuffle_epi8(b, far), w1);
    }
    const __m256i words = narrowed(even, odd), bytes = _mm256_packus_epi16(words, words);
    const int64_t top = _mm256_extract_epi64(bytes, 0), bottom = _mm256_extract_epi64(bytes, 2);
    const int32_t rows[] = {int32_t(top), int32_t(top >> 32), int32_t(bottom), int32_t(bottom >> 32)};
    for (int row = 0; row < kRowsAtOnce; ++row) std::memcpy(out + row * out_stride, rows + row, 4);
  }
}
#endif

template <typename Item>
void paint_as(const Canvas& canvas, ptrdiff_t y, const uint8_t* in, size_t width) {
  const ptrdiff_t step = canvas.x_stride, plane = canvas.channel_stride;
  Item* out = reinterpret_cast<Item*>(canvas.data) + y * canvas.y_stride;
  if (const auto* tables = reinterpret_cast<const Item*>(canvas.tables)) {
    for (size_t x = 0; x < width; ++x, in += 3, out += step) {
      const Item red = tables[in[0]], green = tables[256 + in[1]], blue = tables[512 + in[2]];
      out[0] = red, out[plane] = green, out[2 * plane] = blue;
    }
  } else if (step == 3 && plane == 1) {
    std::memcpy(out, in, 3 * width);
  } else {
    for (size_t x = 0; x < width; ++x, in += 3, out += step) {
      const Item red = in[0], green = in[1], blue = in[2];
      out[0] = red, out[plane] = green, out[2 * plane] = blue;
    }
  }
}

void paint(const Canvas& canvas, ptrdiff_t y, const uint8_t* in, size_t width) {
  switch (canvas.item) {
    case 1: return paint_as<uint8_t>(canvas, y, in, width);
    case 2: return paint_as<uint16_t>(canvas, y, in, width);
    case 4: return paint_as<uint32_t>(canvas, y, in, width);
    default: return paint_as<uint64_t>(canvas, y, in, width);
  }
}

}  // namespace

bool has_avx2() {
#ifdef FEEDLINE_AVX2
  return __builtin_cpu_supports("avx2");
#else
  return false;
#endif
}

void Taps::compute(const Span& span, int out, int shrink) {
  const int least = span.low / shrink, most = (span.high + shrink - 1) / shrink;
  const double step = (span.to - span.from) / shrink / out, reach = std::max(step, 1.0);
  const double origin = span.from / shrink, slope = 1 / reach;
  width = (static_cast<int>(2 * reach) + 2 + 3) / 4 * 4;
  first.resize(out), count.resize(out);
  weights.assign(static_cast<size_t>(out) * width, 0);
  low = most, high = least;
  for (int i = 0; i < out; ++i) {
    const double centre = origin + ((span.reversed ? out - 1 - i : i) + 0.5) * step;
    const int begin = std::clamp(static_cast<int>(centre - reach + 0.5), least, most - 1);
    const int end = std::clamp(static_cast<int>(centre + reach + 0.5), begin + 1, most);
    const auto triangle = [&](int at) { return std::max(1 - std::abs(at + 0.5 - centre) * slope, 1e-9); };
    double total = 0, sum = 0;
    for (int at = begin; at < end; ++at) total += triangle(at);
    // Rounding the running sum makes the weights add up exactly, however many there are.
    const double unit = (1 << kBits) / total;
    int16_t* weight = &weights[static_cast<size_t>(i) * width];
    for (int at = begin, given = 0; at < end; ++at) {
      sum += triangle(at);
      const int due = static_cast<int>(sum * unit + 0.5);
      *weight++ = static_cast<int16_t>(due - std::exchange(given, due));
    }
    first[i] = begin, count[i] = end - begin;
    low = std::min(low, begin), high = std::max(high, end);
  }
}

Rect Resizer::plan(const View& view, Size out, int shrink) {
  x_.compute(view.x, out.width, shrink);
  y_.compute(view.y, out.height, shrink);
  return {x_.low, y_.low, x_.high, y_.high};
}

void Resizer::run(const Pixels& pixels, const Canvas& canvas) {
  const size_t width = x_.first.size(), height = y_.first.size();
  const size_t bytes = size_t{3} * (x_.high - x_.low);
  const size_t in_stride = bytes + kSlack, out_stride = 3 * width + kSlack;
  blended_.resize(kRowsAtOnce * in_stride), resized_.resize(kRowsAtOnce * out_stride);
  for (size_t top = 0; top < height; top += kRowsAtOnce) {
    const size_t rows = std::min<size_t>(kRowsAtOnce, height - top);
    for (size_t row = 0, y = top; row < rows; ++row, ++y) {
      const uint8_t* in =
          pixels.data + (y_.first[y] - pixels.top) * pixels.stride + 3 * (x_.low - pixels.left);
      const int16_t* weights = &y_.weights[y * y_.width];
      uint8_t* out = &blended_[row * in_stride];
      size_t done = 0;
#ifdef FEEDLINE_AVX2
      if (simd_) done = blend_rows_avx2(out, in, pixels.stride, weights, y_.count[y], bytes);
#endif
      blend_rows(out, in, pixels.stride, weights, y_.count[y], done, bytes);
      if (!simd_) blend_columns(&resized_[row * out_stride], out, x_);
    }
#ifdef FEEDLINE_AVX2
    if (simd_) blend_columns_avx2(resized_.data(), out_stride, blended_.data(), in_stride, x_);
#endif
    for (size_t row = 0; row < rows; ++row)
      paint(canvas, top + row, &resized_[row * out_stride], width);
  }
}

}  // namespace feedline::vision
