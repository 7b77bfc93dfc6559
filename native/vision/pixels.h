// The kernels that move or convert pixels without filtering them. Any layout will do.
#pragma once

#include "steps.h"

namespace feedline::vision {

// Both have the same type, size and channels.
void copy(const Image& source, const Image& out, bool simd);

// Writes `value * scale + offset` as floats. The source has 8 or 16 bits, or floats.
void copy_as_floats(const Image& source, const Image& out, const PerChannel& scale,
                    const PerChannel& offset, bool simd);

// Scales floats, and rounds them to `out`'s 8 or 16 bits.
void copy_as_levels(const Image& source, const Image& out, float scale, bool simd);

// Looks bytes up in 256 entries for each channel, which have the width of `out`'s items.
void copy_through(const Image& source, const Image& out, const void* tables);

// Pixel (x, y) of `out`, which is planar, becomes pixel (xs[x], ys[y]) of the source.
void remap(const Image& source, const Image& out, const std::vector<int>& xs,
           const std::vector<int>& ys);

void fill(const Image& image, const PerChannel& value, bool is_mask);
void erase(const Image& image, const Erase& patch);

}  // namespace feedline::vision
