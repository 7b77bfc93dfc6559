// Moves a bounding box with its image.
#pragma once

#include <cmath>

#include "steps.h"

namespace feedline::vision {

// Left, top, right and bottom, in pixels.
using Box = std::array<double, 4>;

// The least upright box around the corners' images under the inverse of `m`.
inline Box warped(const Box& box, const Matrix& m) {
  const double determinant = m[0] * m[4] - m[1] * m[3];
  Box around{HUGE_VAL, HUGE_VAL, -HUGE_VAL, -HUGE_VAL};
  for (int corner = 0; corner < 4; ++corner) {
    const double across = box[corner & 2] - m[2], down = box[corner % 2 * 2 + 1] - m[5];
    const double x = (m[4] * across - m[1] * down) / determinant,
                 y = (m[0] * down - m[3] * across) / determinant;
    around = {std::min(around[0], x), std::min(around[1], y), std::max(around[2], x),
              std::max(around[3], y)};
  }
  return around;
}

// The box is clipped after each step. False once nothing of it is left.
inline bool follow(Box& box, const Steps& steps, Size size) {
  const auto clip = [&] {
    for (int i = 0; i < 4; ++i)
      box[i] = std::clamp<double>(box[i], 0, i % 2 ? size.height : size.width);
    return box[0] < box[2] && box[1] < box[3];
  };
  const auto crop = [&](Rect rect) {
    for (int i = 0; i < 4; ++i) box[i] -= i % 2 ? rect.top : rect.left;
    size = rect.size();
  };
  for (const Step& step : steps.list) {
    if (!clip()) return false;
    if (const auto* inside = std::get_if<Crop>(&step)) {
      crop(inside->rect);
    } else if (const auto* pad = std::get_if<Pad>(&step)) {
      crop(pad->rect);
    } else if (const auto* resize = std::get_if<Resize>(&step)) {
      for (int i = 0; i < 4; ++i)
        box[i] *= i % 2 ? double(resize->size.height) / size.height
                        : double(resize->size.width) / size.width;
      size = resize->size;
    } else if (const auto* flip = std::get_if<Flip>(&step)) {
      const int axis = !flip->horizontal, side = axis ? size.height : size.width;
      box[axis] = side - std::exchange(box[axis + 2], side - box[axis]);
    } else if (const auto* warp = std::get_if<Warp>(&step)) {
      box = warped(box, warp->source), size = warp->size;
    } else if (const auto* least = std::get_if<DropSmallBoxes>(&step)) {
      const double width = box[2] - box[0], height = box[3] - box[1];
      if (std::min(width, height) < least->side || width * height < least->area) return false;
    }
  }
  return clip();
}

}  // namespace feedline::vision
