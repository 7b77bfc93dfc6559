// The NEON arithmetic that resizing and warping share.
#pragma once

#include <cstdint>

#include "simd.h"

#ifdef FEEDLINE_NEON
namespace feedline::vision {

// `pixels` begins with four RGB pixels. Adds their weighted sums to the first three lanes of `sum`.
inline int32x4_t add_four_pixels(int32x4_t sum, const uint8_t* pixels, int16x4_t weights) {
  // An index past the table gives 0, so one lookup both picks the levels and widens them.
  static constexpr uint8_t kPicks[2][16] = {
      {0, 16, 1, 16, 2, 16, 16, 16, 3, 16, 4, 16, 5, 16, 16, 16},
      {6, 16, 7, 16, 8, 16, 16, 16, 9, 16, 10, 16, 11, 16, 16, 16}};
  const uint8x16_t bytes = vld1q_u8(pixels);
  const int16x8_t first = vreinterpretq_s16_u8(vqtbl1q_u8(bytes, vld1q_u8(kPicks[0])));
  const int16x8_t last = vreinterpretq_s16_u8(vqtbl1q_u8(bytes, vld1q_u8(kPicks[1])));
  sum = vmlal_lane_s16(sum, vget_low_s16(first), weights, 0);
  sum = vmlal_high_lane_s16(sum, first, weights, 1);
  sum = vmlal_lane_s16(sum, vget_low_s16(last), weights, 2);
  return vmlal_high_lane_s16(sum, last, weights, 3);
}

// Eight sums without their `kShift` bits of fraction, clipped to bytes.
template <int kShift>
uint8x8_t to_bytes(int32x4_t low, int32x4_t high) {
  if constexpr (kShift <= 16)
    return vqmovn_u16(vqshrun_high_n_s32(vqshrun_n_s32(low, kShift), high, kShift));
  else
    return to_bytes<16>(vshrq_n_s32(low, kShift - 16), vshrq_n_s32(high, kShift - 16));
}

}  // namespace feedline::vision
#endif
