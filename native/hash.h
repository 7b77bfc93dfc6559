// Saved states depend on every constant here: treat this file as a stored format.
#pragma once

#include <cstdint>

namespace feedline {

constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;

// The SplitMix64 finaliser.
inline uint64_t scramble(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

inline uint64_t word(uint64_t key, uint64_t counter) {
  return scramble(key + (counter + 1) * kGolden);
}

}  // namespace feedline
