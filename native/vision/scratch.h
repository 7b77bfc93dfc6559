// Memory that is reused from image to image, and never zeroed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace feedline::vision {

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
