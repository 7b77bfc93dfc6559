// Decodes part of a JPEG with libjpeg-turbo, and refuses what the library would only warn of.
#pragma once

#include "image.h"

namespace feedline::vision {

// Empty in a build without the library.
std::string jpeg_library();

class Jpeg {
 public:
  // With `own_huffman`, baseline files go through the entropy decoder of huffman.h.
  Jpeg(bool own_huffman, bool simd);
  ~Jpeg();

  // Reads the header. False if the data is something that this decoder doesn't take.
  bool open(const uint8_t* data, size_t size);
  Size size() const;
  int channels() const;
  // From 1 to 8, as EXIF numbers them.
  int orientation() const;

  // That part of the picture shrunk 1, 2, 4 or 8 times, as RGB or one grey channel.
  // It may be called once for each `open`, and the pixels last until the next call.
  Image decode(Rect wanted, int shrink, bool grey);

  // How many files the own entropy decoder has finished.
  size_t decoded_by_own_huffman() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace feedline::vision
