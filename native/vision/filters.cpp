// The adjustments that read a pixel's neighbours.
#include <cmath>

#include "colour.h"
#include "simd.h"

namespace feedline::vision {
namespace {

// Taps that weigh less than this against the centre change no level.
constexpr double kNegligible = 1e-4;

// From the centre outwards.
std::vector<float> gaussian(int size, double sigma) {
  std::vector<double> weights{1};
  double total = 1;
  for (int k = 1; k <= size / 2; ++k) {
    const double weight = std::exp(-0.5 * k * k / (sigma * sigma));
    if (!(weight >= kNegligible)) break;
    weights.push_back(weight), total += 2 * weight;
  }
  std::vector<float> shares;
  for (double weight : weights) shares.push_back(static_cast<float>(weight / total));
  return shares;
}

// `at(k)` is the run of values k taps from the centre. Sums stay in registers for a block at a
// time.
template <typename At, typename Store>
void convolve(const std::vector<float>& taps, ptrdiff_t width, At at, Store store) {
  const auto block = [&, weights = taps.data(), reach = static_cast<int>(taps.size())](ptrdiff_t x,
                                                                                       auto size) {
    constexpr int kSize = decltype(size)::value;
    float sums[kSize];
    for (int i = 0; i < kSize; ++i) sums[i] = at(0)[x + i] * weights[0];
    for (int k = 1; k < reach; ++k) {
      const auto *before = at(-k) + x, *after = at(k) + x;
      for (int i = 0; i < kSize; ++i) sums[i] += (before[i] + after[i]) * weights[k];
    }
    for (int i = 0; i < kSize; ++i) store(x + i, sums[i]);
  };
  constexpr int kBlock = 32;
  if (width < kBlock)
    for (ptrdiff_t x = 0; x < width; ++x) block(x, std::integral_constant<int, 1>());
  else  // The last block overlaps the one before.
    for (ptrdiff_t x = 0; x < width; x += kBlock)
      block(std::min(x, width - kBlock), std::integral_constant<int, kBlock>());
}

template <typename T>
void blur_plane(const Image in, const Image out, const std::vector<float>& across,
                const std::vector<float>& down) {
  const int side = static_cast<int>(across.size()) - 1, above = static_cast<int>(down.size()) - 1;
  std::vector<const T*> rows;
  for (int y = -above; y < in.height + above; ++y)
    rows.push_back(in.row<T>(reflected(y, in.height)));
  std::vector<std::pair<int, int>> margins;
  for (int k = 1; k <= side; ++k)
    for (int x : {-k, in.width - 1 + k}) margins.emplace_back(x, reflected(x, in.width));
  std::vector<float> padded(in.width + 2 * side);
  float* const line = padded.data() + side;
  for (int y = 0; y < in.height; ++y) {
    convolve(
        down, in.width, [centre = &rows[y + above]](int k) { return centre[k]; },
        [line](ptrdiff_t x, float sum) { line[x] = sum; });
    for (const auto& [x, from] : margins) line[x] = line[from];
    convolve(
        across, in.width, [line](int k) { return line + k; },
        [result = out.row<T>(y)](ptrdiff_t x, float sum) {
          if constexpr (std::is_floating_point_v<T>)
            result[x] = sum;
          else
            result[x] = static_cast<T>(static_cast<int>(sum + 0.5f));
        });
  }
}

// Moves each pixel away from Pillow's smoothing of it. The border stays as it is.
template <typename T>
void sharpen_row(const T* __restrict above, const T* __restrict row, const T* __restrict below,
                 T* __restrict out, ptrdiff_t width, float factor, float white) {
  for (ptrdiff_t x = 1; x < width - 1; ++x) {
    const auto sum = above[x - 1] + above[x] + above[x + 1] + row[x - 1] + 5 * row[x] + row[x + 1] +
                     below[x - 1] + below[x] + below[x + 1];
    float smooth = sum * (1.0f / 13);
    if constexpr (!std::is_floating_point_v<T>)
      smooth = static_cast<float>(static_cast<int>(smooth + 0.5f));
    out[x] = clipped<T>(smooth + factor * (row[x] - smooth), white);
  }
}

}  // namespace

void sharpen(const Planes& planes, const Image& out, double factor) {
  with_levels(out.type, [&](auto zero) {
    using T = decltype(zero);
    std::copy_n(planes.plane<T>(0), planes.area() * out.channels, out.row<T>(0));
    vectorised(planes.simd, [in = planes.image, out, factor = float(factor), white = planes.white] {
      for (int c = 0; c < in.channels; ++c)
        for (int y = 1; y < in.height - 1; ++y)
          sharpen_row(in.template row<T>(y - 1, c), in.template row<T>(y, c),
                      in.template row<T>(y + 1, c), out.template row<T>(y, c), in.width, factor,
                      white);
    });
  });
}

void blur(const Planes& planes, const Image& out, Blur step) {
  const auto across = gaussian(step.kernel.width, step.sigma),
             down = gaussian(step.kernel.height, step.sigma);
  with_levels(out.type, [&](auto zero) {
    for (int c = 0; c < out.channels; ++c)
      vectorised(planes.simd, [&] {
        blur_plane<decltype(zero)>(planes.image.plane(c), out.plane(c), across, down);
      });
  });
}

}  // namespace feedline::vision
