// What the image kernels share. Nothing here touches Python.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace feedline::vision {

constexpr int64_t kMostPixels = int64_t{1} << 28;

struct Size {
  int width, height;
};

struct Rect {
  int left, top, right, bottom;
};

// Packed RGB rows that cover part of a picture.
struct Pixels {
  const uint8_t* data;  // the pixel at (left, top)
  ptrdiff_t stride;
  int left, top;
};

// Memory that is reused from image to image, and never zeroed.
class Scratch {
 public:
  uint8_t* reserve(size_t size) {
    if (size > size_) data_.reset(new uint8_t[size]), size_ = size;
    return data_.get();
  }

 private:
  std::unique_ptr<uint8_t[]> data_;
  size_t size_ = 0;
};

}  // namespace feedline::vision
