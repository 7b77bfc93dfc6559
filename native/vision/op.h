// An operation of a recipe makes its random choices for one image, and adds the steps for them.
// Saved states go on with the same images: treat the use of the random words as a stored format.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cmath>
#include <functional>

#include "../hash.h"
#include "steps.h"

namespace feedline::vision {

constexpr double kPi = 3.14159265358979323846;

struct Range {
  double low, high;
};

class Random {
 public:
  explicit Random(uint64_t key) : key_(key) {}

  uint64_t next() { return word(key_, used_++); }
  double uniform() { return (next() >> 11) * 0x1p-53; }
  double uniform(Range range) { return range.low + uniform() * (range.high - range.low); }
  double log_uniform(Range range) {
    return std::exp(uniform({std::log(range.low), std::log(range.high)}));
  }
  int below(size_t count) { return static_cast<int>(next() % count); }

  double normal() {
    const double radius = std::sqrt(-2 * std::log(1 - uniform()));
    return radius * std::cos(2 * kPi * uniform());
  }

  // For a nested operation, so that later draws do not depend on how many that one makes.
  Random branch() { return Random(next()); }

 private:
  uint64_t key_, used_ = 0;
};

// It runs without the GIL. Its steps point into it, so it must outlive them.
using Op = std::function<void(Steps&, Random)>;

// An operation's arguments, as a dict from feedline.vision. They were checked there, so these
// checks only keep memory safe.
class Spec {
 public:
  explicit Spec(nanobind::handle dict) : dict_(nanobind::cast<nanobind::dict>(dict)) {}

  bool has(const char* name) const { return dict_.contains(name) && !dict_[name].is_none(); }
  bool flag(const char* name) const { return has(name) && nanobind::cast<bool>(dict_[name]); }
  std::string text(const char* name) const { return nanobind::cast<std::string>(dict_[name]); }
  double number(const char* name) const {
    return checked(nanobind::cast<double>(dict_[name]), name);
  }
  int whole(const char* name) const { return static_cast<int>(number(name)); }

  std::vector<double> numbers(const char* name, size_t least = 1) const {
    auto values = nanobind::cast<std::vector<double>>(dict_[name]);
    if (values.size() < least) refuse(name);
    for (double value : values) checked(value, name);
    return values;
  }

  Range range(const char* name) const {
    const auto values = numbers(name, 2);
    return {values[0], values[1]};
  }

  // From (height, width).
  Size size(const char* name) const {
    const Range sides = range(name);
    return checked_size(sides.high, sides.low);
  }

  // Its index among `choices`, as an enumeration in the same order.
  template <typename Enum>
  Enum one_of(const char* name, std::initializer_list<const char*> choices) const {
    const auto found = std::find(choices.begin(), choices.end(), text(name));
    if (found == choices.end()) refuse(name);
    return static_cast<Enum>(found - choices.begin());
  }

  Filter filter() const {
    return one_of<Filter>("interpolation", {"nearest", "bilinear", "bicubic"});
  }
  Fill fill() const { return {{numbers("fill")}, {numbers("mask_fill")}}; }
  std::vector<Op> children() const;

 private:
  [[noreturn]] static void refuse(const char* name) {
    throw nanobind::value_error(
        (std::string("an operation's ") + name + " is out of range").c_str());
  }

  static double checked(double value, const char* name) {
    if (!(std::abs(value) <= kMostPixels)) refuse(name);
    return value;
  }

  nanobind::dict dict_;
};

Op make_op(nanobind::handle spec);

// Each is empty if `kind` is none of its own.
Op make_geometry_op(const std::string& kind, const Spec& spec);
Op make_colour_op(const std::string& kind, const Spec& spec);

// How far an adjustment goes: `offset + sign * scale * level`, within `limits`. The level is one
// of `values`, or else is uniform in `levels`, or normal and clipped to them.
class Amount {
 public:
  explicit Amount(const Spec& spec);
  // `unit` multiplies the scale, for amounts that are shares of a side.
  double draw(Random& random, double unit = 1) const;

 private:
  std::vector<double> values_;
  Range levels_{}, normal_{}, limits_;
  double scale_, offset_;
  bool is_whole_, is_signed_;
};

}  // namespace feedline::vision
