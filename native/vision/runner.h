// Applies one image's steps, between two buffers that stay in the cache.
#pragma once

#include <functional>
#include <optional>

#include "colour.h"
#include "resize.h"

namespace feedline::vision {

// Gives the memory for a result of that type, size and number of channels.
using Destination = std::function<Image(Type, Size, int)>;

struct RunOptions {
  int channels;  // 1 or 3, or 0 to keep the source's
  bool is_mask, simd;
  const void* tables;  // if set, the result is looked up in them
};

// The calls come in this order for each image, so that several runners can share one decode.
class Runner {
 public:
  explicit Runner(RunOptions options) : options_(options), resizer_(options.simd) {}

  // The steps are those of the upright picture. They must last until `finish`.
  void begin(const Steps& steps, Size stored, int orientation);
  // How many times smaller the source could be decoded: 1, 2, 4 or 8.
  int shrink() const;
  // The part of the source, shrunk that many times, that `finish` needs.
  Rect wanted(int shrink, Type type);
  void finish(const Image& part, const Destination& destination);

 private:
  bool filters() const;
  void apply_view();
  void apply(const Pad& step);
  void apply(const Warp& step);
  void apply(const Adjust& step);
  void apply(const SetChannels& step);
  void apply(const Blur& step);
  void apply(const ToFloat& step);
  void apply(const ToBytes& step);
  void apply(const Normalize& step);
  void apply(const Erase& step);
  template <typename Other>
  void apply(const Other&) {}  // Views take crops, flips and resizes. Boxes are not pixels.
  void write(const Image& out);

  Scratch& spare() { return scratch_[next_scratch_]; }
  void replace(const Image& image) { image_ = image, next_scratch_ ^= 1, is_own_ = true; }
  void settle();
  Planes planes();

  RunOptions options_;
  Resizer resizer_;
  std::optional<View> view_;
  const Step *next_, *end_;

  Image image_;
  Scratch scratch_[2], margins_;
  int next_scratch_ = 0;
  bool is_own_;  // whether the image lies in `scratch_`, and may be changed
  Type result_;  // 16 bits are worked on as floats, and floats may be still to make
  float white_;
  // A conversion to floats is put off, as it can usually be done while writing the result.
  struct Conversion {
    PerChannel scale, offset;
  };
  std::optional<Conversion> conversion_;
};

}  // namespace feedline::vision
