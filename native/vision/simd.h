// Runs plain loops with wider instructions where the processor has them.
#pragma once

#if defined(__GNUC__) && defined(__x86_64__)
#include <immintrin.h>
#define FEEDLINE_AVX2 __attribute__((target("avx2,bmi,bmi2")))
#elif defined(__aarch64__) && defined(__AARCH64EL__)
#include <arm_neon.h>
#define FEEDLINE_NEON
#endif

namespace feedline::vision {

inline bool has_avx2() {
#ifdef FEEDLINE_AVX2
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2");
#else
  return false;
#endif
}

// Every arm64 processor has NEON, so there the compiler uses it for the plain loops too.
inline bool has_neon() {
#ifdef FEEDLINE_NEON
  return true;
#else
  return false;
#endif
}

#ifdef FEEDLINE_AVX2
template <typename Loop>
FEEDLINE_AVX2 __attribute__((flatten)) auto with_avx2(Loop loop) {
  return loop();
}
#endif

// `loop` is compiled twice, and gives the same result either way. It should capture by value,
// since a store through a byte pointer could change anything that it only refers to.
template <typename Loop>
auto vectorised([[maybe_unused]] bool simd, Loop loop) {
#ifdef FEEDLINE_AVX2
  if (simd) return with_avx2(loop);
#endif
  return loop();
}

}  // namespace feedline::vision
