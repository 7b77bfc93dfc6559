// The adjustments that work a pixel at a time.
#include "colour.h"

#include <cmath>
#include <limits>
#include <numeric>

#include "simd.h"

namespace feedline::vision {
namespace {

inline uint8_t grey_of(uint8_t r, uint8_t g, uint8_t b) {
  return static_cast<uint8_t>((r * 19595 + g * 38470 + b * 7471 + 0x8000) >> 16);
}

inline float grey_of(float r, float g, float b) { return r * 0.299f + g * 0.587f + b * 0.114f; }

// Unlike std::min and std::max these take values, which lets loops vectorise.
inline float lesser(float a, float b) { return a < b ? a : b; }
inline float greater(float a, float b) { return a > b ? a : b; }

template <typename T>
class Adjuster {
 public:
  explicit Adjuster(const Planes& planes) : planes_(planes), white_(planes.white) {}

  void run(Adjust step) {
    const float amount = static_cast<float>(step.amount), white = white_, level = white / 255;
    const bool is_colour = planes_.image.channels != 1;
    switch (step.colour) {
      case Colour::kBrightness: return towards(0, amount);
      case Colour::kContrast: return towards(mean_grey(), amount);
      case Colour::kSaturation: return is_colour ? saturate(amount) : void();
      case Colour::kGrey: return is_colour ? desaturate() : void();
      case Colour::kHue: return is_colour ? turn_hue(amount) : void();
      case Colour::kPosterize: return posterize(std::clamp(static_cast<int>(amount), 0, 8));
      case Colour::kInvert: return solarize(std::numeric_limits<float>::lowest());
      case Colour::kSolarize: return solarize(static_cast<float>(step.amount * white / 255));
      case Colour::kSolarizeAt: return solarize(amount);
      case Colour::kSolarizeAdd:
        return each_value(
            [=](float value) { return value + (value < 128 * level ? amount * level : 0); });
      case Colour::kAutoContrast:
        for (int c = 0; c < planes_.image.channels; ++c) stretch(c);
        return;
      case Colour::kEqualize:
        for (int c = 0; c < planes_.image.channels; ++c) equalize(c);
        return;
      case Colour::kSharpness: return;  // It is a filter.
    }
  }

  void make_grey() {
    each_pixel([](T& r, T& g, T& b) { r = grey_of(r, g, b); });
  }

 private:
  template <typename Change>
  void each_value(T* values, size_t count, Change change) {
    vectorised(planes_.simd, [=, white = white_] {
      for (size_t i = 0; i < count; ++i) values[i] = clipped<T>(change(values[i]), white);
    });
  }

  template <typename Change>
  void each_value(Change change) {
    each_value(planes_.plane<T>(0), planes_.area() * planes_.image.channels, change);
  }

  template <typename Change>
  static void each_of(T* __restrict r, T* __restrict g, T* __restrict b, size_t count,
                      Change change) {
    for (size_t i = 0; i < count; ++i) change(r[i], g[i], b[i]);
  }

  void require_colour() const {
    if (planes_.image.channels != 3)
      throw BadImage("contrast, saturation, hue and grey need 1 or 3 channels, and the image has " +
                     std::to_string(planes_.image.channels) +
                     ". Leave those out, or use mode='RGB'");
  }

  template <typename Change>
  void each_pixel(Change change) {
    require_colour();
    vectorised(planes_.simd, [r = planes_.plane<T>(0), count = planes_.area(), change] {
      each_of(r, r + count, r + 2 * count, count, change);
    });
  }

  void towards(float base, float factor) {
    each_value([=](float value) { return base + factor * (value - base); });
  }

  // Like desaturate, it clips no float, which may have been normalised.
  void solarize(float least) {
    vectorised(planes_.simd, [=, white = static_cast<T>(white_), values = planes_.plane<T>(0),
                              count = planes_.area() * planes_.image.channels] {
      for (size_t i = 0; i < count; ++i)
        values[i] = values[i] < least ? values[i] : static_cast<T>(white - values[i]);
    });
  }

  void desaturate() {
    each_pixel([](T& r, T& g, T& b) { r = g = b = grey_of(r, g, b); });
  }

  float mean_grey() {
    using Sum = std::conditional_t<std::is_floating_point_v<T>, double, uint64_t>;
    const bool is_colour = planes_.image.channels != 1;
    if (is_colour) require_colour();
    const Sum sum = vectorised(planes_.simd, [=, r = planes_.plane<T>(0), count = planes_.area()] {
      if (!is_colour) return std::accumulate(r, r + count, Sum{});
      Sum total = 0;
      for (size_t i = 0; i < count; ++i) total += grey_of(r[i], r[count + i], r[2 * count + i]);
      return total;
    });
    const double mean = static_cast<double>(sum) / planes_.area();
    return static_cast<float>(std::is_floating_point_v<T> ? mean : std::floor(mean + 0.5));
  }

  void saturate(float factor) {
    each_pixel([=, white = white_](T& r, T& g, T& b) {
      const float grey = grey_of(r, g, b);
      const auto mixed = [=](float value) {
        return clipped<T>(grey + factor * (value - grey), white);
      };
      r = mixed(r), g = mixed(g), b = mixed(b);
    });
  }

  // Keeps each pixel's largest and smallest value. Hues count sixths of the circle.
  void turn_hue(float turns) {
    const float shift = 6 * (turns - std::floor(turns)),
                half = std::is_floating_point_v<T> ? 0 : 0.5f;
    each_pixel([=, white = white_](T& red, T& green, T& blue) {
      const float r = red, g = green, b = blue;
      const float most = greater(r, greater(g, b)), chroma = most - lesser(r, lesser(g, b));
      const float lead = most == r ? g - b : most == g ? b - r + 2 * chroma : r - g + 4 * chroma;
      const float hue = lead / greater(chroma, 1e-20f) + shift;  // from -1 to 11
      const auto channel = [=](float start) {
        float place = hue + start;
        place -= place >= 6 ? 6 : 0, place -= place >= 6 ? 6 : 0;
        return clipped<T>(most - chroma * lesser(greater(lesser(place, 4 - place), 0), 1) + half,
                          white);
      };
      red = channel(5), green = channel(3), blue = channel(1);
    });
  }

  void posterize(int bits) {
    const float step = (white_ == 1 ? 1 : white_ + 1) / (1 << bits), count = 1 / step;
    each_value([=, white = white_, top = float((1 << bits) - 1)](float value) {
      return static_cast<int>(lesser(clipped<float>(value, white) * count, top)) * step;
    });
  }

  void stretch(int channel) {
    T* values = planes_.plane<T>(channel);
    const auto [low, high] = vectorised(planes_.simd, [=, count = planes_.area()] {
      T least = values[0], most = least;
      for (size_t i = 0; i < count; ++i)
        least = values[i] < least ? values[i] : least, most = values[i] > most ? values[i] : most;
      return std::pair<float, float>(least, most);
    });
    if (low < high)
      each_value(values, planes_.area(),
                 [base = low, range = high - low, white = white_](float value) {
                   return (value - base) * white / range;
                 });
  }

  // Floats from 0 to 1 are counted in 256 levels.
  void equalize(int channel) {
    const int top = white_ == 1 ? 255 : static_cast<int>(white_);
    const auto level_of = [scale = top / white_, top](T value) -> int {
      if constexpr (std::is_floating_point_v<T>)
        return static_cast<int>(clipped<float>(value * scale + 0.5f, top));
      else
        return value;
    };
    T* values = planes_.plane<T>(channel);
    const size_t count = planes_.area();
    // Neighbours are often equal, so they are counted apart, and one count need not wait for the
    // last.
    constexpr int kWays = 4;
    std::vector<uint32_t> ways((top + 1) * kWays), counts(top + 1);
    for (size_t i = 0; i < count; ++i) ++ways[level_of(values[i]) * kWays + i % kWays];
    for (size_t i = 0; i < ways.size(); ++i) counts[i / kWays] += ways[i];
    const size_t darker =
        count - *std::find_if(counts.rbegin(), counts.rend(), [](uint32_t n) { return n; });
    // Pillow's step is a whole number of pixels, which at 16 bits would mostly be 0.
    const double step = top == 255 ? darker / top : static_cast<double>(darker) / top;
    if (step == 0) return;
    std::vector<T> table(top + 1);
    for (size_t level = 0, below = static_cast<size_t>(step / 2); level < table.size();
         below += counts[level++])
      table[level] =
          clipped<T>(static_cast<float>(std::floor(below / step)) * (white_ / top), white_);
    const T* results = table.data();
    for (size_t i = 0; i < count; ++i) values[i] = results[level_of(values[i])];
  }

  const Planes& planes_;
  float white_;
};

}  // namespace

void adjust(const Planes& planes, Adjust step) {
  with_levels(planes.image.type, [&](auto zero) { Adjuster<decltype(zero)>(planes).run(step); });
}

void make_grey(const Planes& planes) {
  with_levels(planes.image.type, [&](auto zero) { Adjuster<decltype(zero)>(planes).make_grey(); });
}

}  // namespace feedline::vision
