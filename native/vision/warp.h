// Affine maps of images, as Pillow samples them: a pixel whose centre falls outside is left alone.
#pragma once

#include "steps.h"

namespace feedline::vision {

// Any layouts and type.
void warp_nearest(const Image& source, const Image& out, const Matrix& matrix);

// Bilinear or bicubic, on bytes or floats. `out` is packed. A copy of the source goes in `spare`.
void warp_smooth(const Image& source, const Image& out, const Warp& warp, Scratch& spare,
                 bool simd);

}  // namespace feedline::vision
