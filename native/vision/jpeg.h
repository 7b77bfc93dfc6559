// Decodes part of a JPEG with libjpeg-turbo, and refuses what the library would only warn of.
#pragma once

#include <stdexcept>
#include <string>

#include "image.h"

namespace feedline::vision {

// Empty in a build without the library.
std::string jpeg_library();

struct BadImage : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Jpeg {
 public:
  Jpeg();
  ~Jpeg();

  // Reads the header. False if the data is something that this decoder doesn't take.
  bool open(const uint8_t* data, size_t size);
  Size size() const;
  int orientation() const;

  // At least `wanted`, of the picture shrunk 1, 2, 4 or 8 times. Valid until the next call.
  Pixels decode(Rect wanted, int shrink);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace feedline::vision
