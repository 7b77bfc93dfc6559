// A run of crops and flips around at most one resize, folded into one pass over the source.
#pragma once

#include "steps.h"

namespace feedline::vision {

// One axis of a view.
struct Span {
  double from, to;  // the result's edges, in source pixels
  int low, high;    // the filter reads only these pixels
  int length;       // of the result
  bool reversed = false;

  explicit Span(int size) : from(0), to(size), low(0), high(size), length(size) {}

  double step() const { return (to - from) / length; }

  // A crop after the resize leaves the filter its neighbours. One before it does not.
  void crop(int first, int last, bool is_resized) {
    if (reversed) first = length - std::exchange(last, length - first);
    const double each = step();
    to = from + last * each, from += first * each;
    length = last - first;
    if (!is_resized) low = static_cast<int>(from), high = static_cast<int>(to);
  }

  void mirror(int size) {
    from = size - std::exchange(to, size - from);
    low = size - std::exchange(high, size - low);
    reversed = !reversed;
  }
};

// `orientation` is EXIF's, from 1 to 8.
inline Size upright(Size stored, int orientation) {
  return orientation >= 5 ? Size{stored.height, stored.width} : stored;
}

struct View {
  Span x, y;
  const Resize* resize = nullptr;
  bool transposed = false;

  explicit View(Size size) : x(size.width), y(size.height) {}

  // Takes steps from `next` on, and returns the first that cannot be folded in.
  const Step* fold(const Step* next, const Step* end) {
    for (; next != end; ++next) {
      if (const auto* crop = std::get_if<Crop>(next)) {
        x.crop(crop->rect.left, crop->rect.right, resize);
        y.crop(crop->rect.top, crop->rect.bottom, resize);
      } else if (const auto* flip = std::get_if<Flip>(next)) {
        (flip->horizontal ? x : y).reversed ^= true;
      } else if (!resize && (resize = std::get_if<Resize>(next))) {
        x.length = resize->size.width, y.length = resize->size.height;
      } else {
        break;
      }
    }
    return next;
  }

  // From the axes of the upright picture, which has this size, to those that it is stored in.
  void turn(Size size, int orientation) {
    if (orientation == 2 || orientation == 3 || orientation == 6 || orientation == 7)
      x.mirror(size.width);
    if (orientation == 3 || orientation == 4 || orientation == 7 || orientation == 8)
      y.mirror(size.height);
    if (orientation >= 5) std::swap(x, y), transposed = true;
  }
};

}  // namespace feedline::vision
