// The AVX2 arithmetic that resizing and warping share.
#pragma once

#include <cstdint>
#include <cstring>

#include "simd.h"

#ifdef FEEDLINE_AVX2
namespace feedline::vision {

FEEDLINE_AVX2 inline __m256i weight_pair(const int16_t* weights) {
  int32_t pair;
  std::memcpy(&pair, weights, sizeof pair);
  return _mm256_set1_epi32(pair);
}

FEEDLINE_AVX2 inline __m256i multiply_add(__m256i sum, __m256i values, __m256i weights) {
  return _mm256_add_epi32(sum, _mm256_madd_epi16(values, weights));
}

FEEDLINE_AVX2 inline __m256i two_rows(const uint8_t* low, const uint8_t* high) {
  return _mm256_inserti128_si256(
      _mm256_castsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(low))),
      _mm_loadu_si128(reinterpret_cast<const __m128i*>(high)), 1);
}

// Each half of `pixels` begins with four RGB pixels. Adds their weighted sums to that half of
// `sum`.
FEEDLINE_AVX2 inline __m256i add_four_pixels(__m256i sum, __m256i pixels, const int16_t* weights) {
  const __m256i near = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1));
  const __m256i far = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1));
  sum = multiply_add(sum, _mm256_shuffle_epi8(pixels, near), weight_pair(weights));
  return multiply_add(sum, _mm256_shuffle_epi8(pixels, far), weight_pair(weights + 2));
}

}  // namespace feedline::vision
#endif
