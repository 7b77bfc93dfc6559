// Which part of a picture is shown, and which way up.
// Saved states go on with the same crops: treat the use of the random words as a stored format.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "image.h"

namespace feedline::vision {

constexpr int kAttempts = 10;
constexpr int kRandomWords = 3 + 2 * kAttempts;

enum class Crop { kNone, kCenter, kRandom };

struct Recipe {
  Size out;
  Crop crop;
  bool flip, exif;
  int resize;  // the short side before a centre crop; 0 for just enough
  double least_area, most_area, least_ratio, most_ratio;
};

// One axis of the view.
struct Span {
  double from, to;  // the output's edges, in source pixels
  int low, high;    // the filter reads only these pixels
  bool reversed = false;

  Span(int first, int last) : from(first), to(last), low(first), high(last) {}

  void mirror(int size) {
    from = size - std::exchange(to, size - from);
    low = size - std::exchange(high, size - low);
    reversed = !reversed;
  }
};

// In the axes of the picture as it is stored.
struct View {
  Span x, y;
  bool transposed = false;
};

inline double uniform(uint64_t word) { return (word >> 11) * 0x1p-53; }

inline Span placed(int length, int size, uint64_t word) {
  const int first = static_cast<int>(word % (size - length + 1));
  return {first, first + length};
}

inline Span centred(double length, int size) {
  const int kept = static_cast<int>(std::clamp<double>(std::nearbyint(length), 1, size));
  return {(size - kept) / 2, (size - kept) / 2 + kept};
}

inline View random_crop(const Recipe& recipe, Size size, const uint64_t* words) {
  const double least = std::log(recipe.least_ratio), most = std::log(recipe.most_ratio);
  for (const uint64_t* pair = words + 3; pair < words + kRandomWords; pair += 2) {
    const double share = recipe.least_area + uniform(pair[0]) * (recipe.most_area - recipe.least_area);
    const double area = share * size.width * size.height;
    const double ratio = std::exp(least + uniform(pair[1]) * (most - least));
    const double width = std::nearbyint(std::sqrt(area * ratio));
    const double height = std::nearbyint(std::sqrt(area / ratio));
    if (width >= 1 && width <= size.width && height >= 1 && height <= size.height)
      return {placed(static_cast<int>(width), size.width, words[1]),
              placed(static_cast<int>(height), size.height, words[2])};
  }
  return {centred(size.height * recipe.most_ratio, size.width),
          centred(size.width / recipe.least_ratio, size.height)};
}

// The middle `out` pixels of the axis once it is resized to `resized`.
inline Span middle(int size, int64_t resized, int out) {
  resized = std::max<int64_t>(resized, out);
  const double first = std::nearbyint((resized - out) / 2.0), step = double(size) / resized;
  Span span(0, size);
  span.from = first * step, span.to = (first + out) * step;
  return span;
}

inline View center_crop(const Recipe& recipe, Size size) {
  const int64_t width = size.width, height = size.height;
  const int64_t to_width = recipe.resize ? recipe.resize : recipe.out.width;
  const int64_t to_height = recipe.resize ? recipe.resize : recipe.out.height;
  const bool by_width = to_width * height >= to_height * width;
  return {middle(size.width, by_width ? to_width : to_height * width / height, recipe.out.width),
          middle(size.height, by_width ? to_width * height / width : to_height, recipe.out.height)};
}

inline Size upright(Size stored, int orientation) {
  return orientation >= 5 ? Size{stored.height, stored.width} : stored;
}

// `orientation` is EXIF's, from 1 to 8.
inline View choose_view(const Recipe& recipe, Size stored, int orientation, const uint64_t* words) {
  const Size size = upright(stored, orientation);
  View view = recipe.crop == Crop::kRandom   ? random_crop(recipe, size, words)
              : recipe.crop == Crop::kCenter ? center_crop(recipe, size)
                                             : View{{0, size.width}, {0, size.height}};
  view.x.reversed = recipe.flip && words[0] >> 63;
  if (orientation == 2 || orientation == 3 || orientation == 6 || orientation == 7)
    view.x.mirror(size.width);
  if (orientation == 3 || orientation == 4 || orientation == 7 || orientation == 8)
    view.y.mirror(size.height);
  return orientation >= 5 ? View{view.y, view.x, true} : view;
}

}  // namespace feedline::vision
