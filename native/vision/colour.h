// Colour adjustments and filters, with Pillow's arithmetic on bytes and torchvision's on floats.
#pragma once

#include "steps.h"

namespace feedline::vision {

// An image of bytes or floats from `planar_image`, which may be changed.
struct Planes {
  Image image;
  float white;  // 255, 65535 or 1
  bool simd;

  template <typename T>
  T* plane(int channel) const {
    return image.row<T>(0, channel);
  }
  size_t area() const { return static_cast<size_t>(image.width) * image.height; }
};

void adjust(const Planes& planes, Adjust step);

// Puts the grey of three channels into the first.
void make_grey(const Planes& planes);

// These two read neighbours, so they write into another image of the same shape.
void sharpen(const Planes& planes, const Image& out, double factor);
void blur(const Planes& planes, const Image& out, Blur step);

// Mirrors an index into [0, size), without repeating the edge.
inline int reflected(int index, int size) {
  const int period = std::max(2 * size - 2, 1), place = (index % period + period) % period;
  return place < size ? place : period - place;
}

// Bytes lose their fraction, as in Pillow.
template <typename T>
T clipped(float value, float white) {
  value = value > 0 ? value : 0;
  value = value < white ? value : white;
  if constexpr (std::is_floating_point_v<T>)
    return value;
  else
    return static_cast<T>(static_cast<int>(value));
}

}  // namespace feedline::vision
