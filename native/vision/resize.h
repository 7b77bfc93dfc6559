// Separable resizing. Bytes are filtered in fixed point, and both paths give the same result.
#pragma once

#include "view.h"

namespace feedline::vision {

// For each output pixel of one axis, the run of source pixels that it mixes.
template <typename Weight>
struct Taps {
  std::vector<int> first, count;
  std::vector<Weight> weights;  // `width` for each output pixel, ending in zeros
  int width, low, high;

  // The source has been shrunk `shrink` times since the span was chosen.
  void compute(const Span& span, const Resize& resize, int shrink);
};

class Resizer {
 public:
  explicit Resizer(bool simd) : simd_(simd) {}

  // Returns the part of the source that `run` must be given. `type` is bytes or floats.
  Rect plan(const View& view, int shrink, Type type);
  // Both are packed. Rows of `out` have the slack that `packed_image` gives.
  void run(const Image& source, const Image& out);

 private:
  void run_bytes(const Image& source, const Image& out);
  void run_floats(const Image& source, const Image& out);

  bool simd_;
  Taps<int16_t> x_, y_;
  Taps<float> float_x_, float_y_;
  std::vector<uint8_t> blended_, unused_row_;
};

}  // namespace feedline::vision
