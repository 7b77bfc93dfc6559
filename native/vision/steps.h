// What is done to one image, once every random choice has been made.
#pragma once

#include <array>
#include <variant>

#include "image.h"

namespace feedline::vision {

enum class Filter { kNearest, kBilinear, kBicubic };
enum class Border { kConstant, kEdge, kReflect, kSymmetric };

// The value of pixels that lie outside of the picture.
struct Fill {
  PerChannel image, mask;
};

// Maps the point (x, y) to (m[0] x + m[1] y + m[2], m[3] x + m[4] y + m[5]).
using Matrix = std::array<double, 6>;

struct Crop {
  Rect rect;
};
struct Pad {
  Rect rect;  // reaches outside of the picture
  Border border;
  const Fill* fill;
};
struct Resize {
  Size size;
  Filter filter;
  bool antialias;
};
struct Flip {
  bool horizontal;
};
struct Warp {
  Matrix source;  // from a point of the result to the point that it shows
  Size size;
  Filter filter;
  const Fill* fill;
};

// Amounts that are levels count from 0 to 255 at any depth, but for kSolarizeAt's, which is a
// value.
enum class Colour {
  kBrightness,
  kContrast,
  kSaturation,
  kSharpness,
  kHue,
  kPosterize,
  kSolarize,
  kSolarizeAt,
  kSolarizeAdd,
  kInvert,
  kAutoContrast,
  kEqualize,
  kGrey,
};
struct Adjust {
  Colour colour;
  double amount;
};
struct SetChannels {
  int count;  // of grey: 1 or 3
};
struct Blur {
  Size kernel;
  double sigma;
};
struct ToFloat {
  bool scales;  // to run from 0 to 1
};
struct ToBytes {
  bool scales;
};
struct Normalize {
  const PerChannel *mean, *spread;
};
enum class Noise { kNone, kPerPixel, kPerChannel };
struct Erase {
  Rect rect;
  const PerChannel* value;
  Noise noise;
  uint64_t key;
};
struct DropSmallBoxes {
  double side, area;
};

using Step = std::variant<Crop, Pad, Resize, Flip, Warp, Adjust, SetChannels, Blur, ToFloat,
                          ToBytes, Normalize, Erase, DropSmallBoxes>;

// The steps so far, and the size that they leave.
struct Steps {
  std::vector<Step> list;
  Size size;

  void restart(Size source) { list.clear(), size = source; }

  // A crop that may reach outside. What lies inside is cropped first, so no more is decoded.
  void crop(Rect rect, Border border = Border::kConstant, const Fill* fill = nullptr) {
    const Rect inside{std::max(rect.left, 0), std::max(rect.top, 0),
                      std::min(rect.right, size.width), std::min(rect.bottom, size.height)};
    const Size wanted = sides(rect.size().width, rect.size().height);
    if (inside.size() == wanted) {
      list.emplace_back(Crop{rect});
    } else if (border == Border::kConstant && inside.left < inside.right &&
               inside.top < inside.bottom) {
      list.emplace_back(Crop{inside});
      const int left = rect.left - inside.left, top = rect.top - inside.top;
      list.emplace_back(Pad{{left, top, left + wanted.width, top + wanted.height}, border, fill});
    } else {
      list.emplace_back(Pad{rect, border, fill});
    }
    size = wanted;
  }

  void resize(double width, double height, Filter filter, bool antialias) {
    const Size wanted = sides(std::max(width, 1.0), std::max(height, 1.0));
    if (!(wanted == size)) list.emplace_back(Resize{size = wanted, filter, antialias});
  }

  void warp(const Matrix& source, Size wanted, Filter filter, const Fill* fill) {
    list.emplace_back(Warp{source, size = wanted, filter, fill});
  }

 private:
  // The area is checked only when memory is needed, since a later crop may make it small.
  static Size sides(double width, double height) {
    return {checked_size(width, 1).width, checked_size(1, height).height};
  }
};

}  // namespace feedline::vision
