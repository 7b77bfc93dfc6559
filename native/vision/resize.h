// Antialiased bilinear resizing in fixed point. The AVX2 and portable paths give the same bytes.
#pragma once

#include <vector>

#include "crop.h"

namespace feedline::vision {

bool has_avx2();

// For each output pixel of one axis, the run of source pixels that it mixes.
struct Taps {
  std::vector<int> first, count;
  std::vector<int16_t> weights;  // `width` for each output pixel, ending in zeros
  int width, low, high;

  // The source has been shrunk `shrink` times since the span was chosen.
  void compute(const Span& span, int out, int shrink);
};

// Where the result goes. Each value passes through a table for its channel, if there is one.
struct Canvas {
  char* data;
  ptrdiff_t x_stride, y_stride, channel_stride;  // in items
  int item;
  const char* tables;
};

class Resizer {
 public:
  explicit Resizer(bool simd) : simd_(simd && has_avx2()) {}

  // Returns the pixels that `run` will read.
  Rect plan(const View& view, Size out, int shrink);
  void run(const Pixels& pixels, const Canvas& canvas);

 private:
  bool simd_;
  Taps x_, y_;
  std::vector<uint8_t> blended_, resized_;
};

}  // namespace feedline::vision
