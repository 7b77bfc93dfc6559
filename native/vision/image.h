// What the image kernels share. Nothing here touches Python.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "scratch.h"

namespace feedline::vision {

constexpr int64_t kMostPixels = int64_t{1} << 28;
constexpr size_t kSlack = 64;  // bytes that vector code may touch past the end of a buffer

// What is wrong with one image, or with an operation on that image.
// In Python it is a ValueError.
struct BadImage : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

struct Size {
  int width, height;

  bool operator==(Size other) const { return width == other.width && height == other.height; }
};

// Sizes are worked out from files and arguments, so they arrive as doubles and are checked.
inline Size checked_size(double width, double height) {
  if (width >= 1 && height >= 1 && width * height <= kMostPixels)
    return {static_cast<int>(width), static_cast<int>(height)};
  const auto text = [](double side) {
    return std::to_string(int64_t(side < 1e18 && side > 0 ? side : 0));
  };
  throw BadImage("the image has " + text(width) + " x " + text(height) +
                 " pixels, and the limit is from 1 to " + std::to_string(kMostPixels));
}

struct Rect {
  int left, top, right, bottom;

  Size size() const { return {right - left, bottom - top}; }
};

// One number for all channels, or one for each.
struct PerChannel {
  std::vector<double> values;

  double operator[](int channel) const { return values[values.size() == 1 ? 0 : channel]; }

  void require(int channels, const char* name) const {
    if (values.size() != 1 && values.size() != static_cast<size_t>(channels))
      throw BadImage(std::string(name) + " has " + std::to_string(values.size()) +
                     " values, but the image has " + std::to_string(channels) +
                     " channels. Give one value, or one for each channel");
  }
};

// Integer types are named by their width alone, as masks are only ever copied.
enum class Type { kUint8, kUint16, kUint32, kUint64, kFloat };

// Calls `visit` with a zero of that type.
template <typename Visit>
auto with_type(Type type, Visit visit) {
  switch (type) {
    case Type::kUint8: return visit(uint8_t{});
    case Type::kUint16: return visit(uint16_t{});
    case Type::kUint32: return visit(uint32_t{});
    case Type::kUint64: return visit(uint64_t{});
    default: return visit(float{});
  }
}

// Colour and filters work on bytes or floats. Images of 16 bits are made floats first.
template <typename Visit>
auto with_levels(Type type, Visit visit) {
  return type == Type::kUint8 ? visit(uint8_t{}) : visit(float{});
}

// A value as an item of that type. Levels are rounded and clipped, and class ids wrap, as a
// signed type has no name of its own here.
template <typename T>
T level_as(double value) {
  if constexpr (std::is_floating_point_v<T>)
    return static_cast<T>(value);
  else
    return value > 0 ? static_cast<T>(std::min<double>(value + 0.5, sizeof(T) == 1 ? 255 : 65535))
                     : 0;
}

template <typename T>
T id_as(double value) {
  if constexpr (std::is_floating_point_v<T>)
    return static_cast<T>(value);
  else
    return static_cast<T>(static_cast<int64_t>(value));
}

inline ptrdiff_t bytes_of(Type type) {
  return with_type(type, [](auto zero) { return ptrdiff_t{sizeof zero}; });
}

// A view of pixels in any layout. Crops, flips and turns change only the view.
struct Image {
  uint8_t* data;
  Type type;
  int width, height, channels;
  ptrdiff_t x_step, y_step, channel_step;  // in items

  Size size() const { return {width, height}; }
  bool is_planar() const { return x_step == 1; }
  bool is_packed() const { return x_step == channels && (channel_step == 1 || channels == 1); }

  template <typename T>
  T* row(ptrdiff_t y, int channel = 0) const {
    return reinterpret_cast<T*>(data) + y * y_step + channel * channel_step;
  }

  Image cropped(Rect rect) const {
    Image part = *this;
    part.data += (rect.left * x_step + rect.top * y_step) * bytes_of(type);
    part.width = rect.right - rect.left, part.height = rect.bottom - rect.top;
    return part;
  }

  Image plane(int channel) const {
    return {
        data + channel * channel_step * bytes_of(type), type, width, height, 1, x_step, y_step, 0};
  }

  Image transposed() const {
    return {data, type, height, width, channels, y_step, x_step, channel_step};
  }

  Image mirrored() const {
    return {data + (width - 1) * x_step * bytes_of(type),
            type,
            width,
            height,
            channels,
            -x_step,
            y_step,
            channel_step};
  }

  Image upside_down() const { return transposed().mirrored().transposed(); }
};

// New images, in memory that `scratch` keeps: with a pixel's channels together, or in planes.
inline Image packed_image(Scratch& scratch, Type type, Size size, int channels) {
  checked_size(size.width, size.height);
  // Vector code writes a little past each row, and must not reach the next.
  const ptrdiff_t row = ptrdiff_t{size.width} * channels + (channels == 3 ? 4 : 0);
  uint8_t* data = scratch.reserve(row * size.height * bytes_of(type) + kSlack);
  return {data, type, size.width, size.height, channels, channels, row, 1};
}

inline Image planar_image(Scratch& scratch, Type type, Size size, int channels) {
  checked_size(size.width, size.height);
  const ptrdiff_t plane = ptrdiff_t{size.width} * size.height;
  uint8_t* data = scratch.reserve(plane * channels * bytes_of(type) + kSlack);
  return {data, type, size.width, size.height, channels, 1, size.width, plane};
}

}  // namespace feedline::vision
