#include "runner.h"

#include "pixels.h"
#include "warp.h"

namespace feedline::vision {
namespace {

// The decoder's own shrinking is coarser than the filter, which is left at least this much.
constexpr double kLeftToFilter = 1.5;
const PerChannel kZero{{0}}, kOne{{1}};

// The source pixel under the centre of each pixel of the result, counted from `span.low`.
std::vector<int> nearest(const Span& span) {
  std::vector<int> places(span.length);
  const double step = span.step();
  for (int i = 0; i < span.length; ++i)
    places[span.reversed ? span.length - 1 - i : i] =
        std::clamp(static_cast<int>(span.from + (i + 0.5) * step), span.low, span.high - 1) -
        span.low;
  return places;
}

std::vector<int> bordered(int first, int last, int size, Border border) {
  std::vector<int> places;
  for (int i = first; i < last; ++i) {
    const int twice = (i % (2 * size) + 2 * size) % (2 * size);
    places.push_back(border == Border::kEdge      ? std::clamp(i, 0, size - 1)
                     : border == Border::kReflect ? reflected(i, size)
                                                  : std::min(twice, 2 * size - 1 - twice));
  }
  return places;
}

}  // namespace

void Runner::begin(const Steps& steps, Size stored, int orientation) {
  const Size size = upright(stored, orientation);
  end_ = steps.list.data() + steps.list.size();
  next_ = view_.emplace(size).fold(steps.list.data(), end_);
  view_->turn(size, orientation);
}

bool Runner::filters() const {
  return view_->resize && view_->resize->filter != Filter::kNearest && !options_.is_mask;
}

int Runner::shrink() const {
  const double step =
      filters() && view_->resize->antialias ? std::min(view_->x.step(), view_->y.step()) : 1;
  int shrink = 1;
  while (shrink < 8 && step >= 2 * shrink * kLeftToFilter) shrink *= 2;
  return shrink;
}

Rect Runner::wanted(int shrink, Type type) {
  const View& view = *view_;
  checked_size(view.x.length, view.y.length);
  return filters() ? resizer_.plan(view, shrink, type)
                   : Rect{view.x.low, view.y.low, view.x.high, view.y.high};
}

void Runner::finish(const Image& part, const Destination& destination) {
  image_ = part, is_own_ = false, result_ = part.type;
  white_ = part.type == Type::kUint8 ? 255 : part.type == Type::kUint16 ? 65535 : 1;
  conversion_.reset();
  if (part.type == Type::kUint16 && !options_.is_mask) {
    const Image floats = packed_image(spare(), Type::kFloat, part.size(), part.channels);
    copy_as_floats(part, floats, kOne, kZero, options_.simd);
    replace(floats);
  }
  if (options_.channels && options_.channels != image_.channels)
    apply(SetChannels{options_.channels});
  apply_view();

  // Patches at the very end are erased in the result, so it needs no copy in floats before.
  const Step* last = end_;
  while (last != next_ && std::holds_alternative<Erase>(last[-1])) --last;
  while (next_ != last) {
    if (const Step* after = view_.emplace(image_.size()).fold(next_, last); after != next_) {
      if (filters()) settle();
      image_ = image_.cropped(wanted(1, image_.type));
      apply_view();
      next_ = after;
    } else if (const Step& step = *next_++; !options_.is_mask ||
                                            std::holds_alternative<Pad>(step) ||
                                            std::holds_alternative<Warp>(step)) {
      std::visit([this](const auto& each) { apply(each); }, step);
    }
  }
  const Image out = destination(result_, image_.size(), image_.channels);
  write(out);
  for (; next_ != end_ && !options_.is_mask; ++next_) erase(out, std::get<Erase>(*next_));
}

// The image is the part that `wanted` named.
void Runner::apply_view() {
  const View& view = *view_;
  const Size size{view.x.length, view.y.length};
  if (filters()) {
    if (!image_.is_packed()) {
      const Image packed = packed_image(spare(), image_.type, image_.size(), image_.channels);
      copy(image_, packed, options_.simd);
      replace(packed);
    }
    const Image out = packed_image(spare(), image_.type, size, image_.channels);
    resizer_.run(image_, out);
    replace(out);
  } else if (view.resize) {
    const Image out = planar_image(spare(), image_.type, size, image_.channels);
    remap(image_, out, nearest(view.x), nearest(view.y));
    replace(out);
  } else {
    if (view.x.reversed) image_ = image_.mirrored();
    if (view.y.reversed) image_ = image_.upside_down();
  }
  if (view.transposed) image_ = image_.transposed();
}

// Makes the floats that were put off, for a step that needs their values.
void Runner::settle() {
  if (!conversion_) return;
  const Image floats = planar_image(spare(), Type::kFloat, image_.size(), image_.channels);
  copy_as_floats(image_, floats, conversion_->scale, conversion_->offset, options_.simd);
  replace(floats);
  conversion_.reset();
}

Planes Runner::planes() {
  settle();
  const bool is_whole = image_.is_planar() && image_.y_step == image_.width &&
                        image_.channel_step == image_.y_step * image_.height;
  if (!is_own_ || !is_whole) {
    const Image planar = planar_image(spare(), image_.type, image_.size(), image_.channels);
    copy(image_, planar, options_.simd);
    replace(planar);
  }
  return {image_, white_, options_.simd};
}

void Runner::apply(const Pad& step) {
  settle();
  const auto [left, top, right, bottom] = step.rect;
  const Image out = planar_image(spare(), image_.type, step.rect.size(), image_.channels);
  if (step.border != Border::kConstant) {
    remap(image_, out, bordered(left, right, image_.width, step.border),
          bordered(top, bottom, image_.height, step.border));
  } else {
    fill(out, options_.is_mask ? step.fill->mask : step.fill->image, options_.is_mask);
    // `Steps::crop` leaves the image either wholly inside or wholly outside.
    if (left <= 0 && top <= 0 && right >= image_.width && bottom >= image_.height)
      copy(image_, out.cropped({-left, -top, image_.width - left, image_.height - top}),
           options_.simd);
  }
  replace(out);
}

void Runner::apply(const Warp& step) {
  settle();
  const bool is_nearest = options_.is_mask || step.filter == Filter::kNearest;
  const Image out =
      (is_nearest ? planar_image : packed_image)(spare(), image_.type, step.size, image_.channels);
  fill(out, options_.is_mask ? step.fill->mask : step.fill->image, options_.is_mask);
  if (is_nearest)
    warp_nearest(image_, out, step.source);
  else
    warp_smooth(image_, out, step, margins_, options_.simd);
  replace(out);
}

void Runner::apply(const Adjust& step) {
  const Planes source = planes();
  if (step.colour != Colour::kSharpness) return adjust(source, step);
  const Image out = planar_image(spare(), image_.type, image_.size(), image_.channels);
  sharpen(source, out, step.amount);
  replace(out);
}

void Runner::apply(const Blur& step) {
  const Planes source = planes();
  const Image out = planar_image(spare(), image_.type, image_.size(), image_.channels);
  blur(source, out, step);
  replace(out);
}

void Runner::apply(const SetChannels& step) {
  settle();
  if (image_.channels != 1) make_grey(planes());
  image_.channels = step.count, image_.channel_step = 0;
}

void Runner::apply(const ToFloat& step) {
  if (result_ == Type::kFloat) return;
  conversion_ = {{{step.scales ? 1.0 / white_ : 1}}, kZero};
  result_ = Type::kFloat, white_ = 1;
}

void Runner::apply(const ToBytes& step) {
  if (result_ == Type::kUint8) return;
  settle();
  const Image out = planar_image(spare(), Type::kUint8, image_.size(), image_.channels);
  copy_as_levels(image_, out, step.scales ? 255 / white_ : 1, options_.simd);
  replace(out);
  result_ = Type::kUint8, white_ = 255;
}

void Runner::apply(const Normalize& step) {
  step.mean->require(image_.channels, "Normalize's mean");
  step.spread->require(image_.channels, "Normalize's std");
  const std::vector<double>& means = step.mean->values;
  if (result_ != Type::kFloat && *std::max_element(means.begin(), means.end()) > 1)
    throw BadImage(
        "Normalize has a mean above 1, but levels run from 0 to 1. Divide mean and std by " +
        std::to_string(static_cast<int>(white_)));
  apply(ToFloat{true});
  const Conversion before = conversion_.value_or(Conversion{kOne, kZero});
  Conversion& after = conversion_.emplace();
  for (int c = 0; c < image_.channels; ++c) {
    after.scale.values.push_back(before.scale[c] / (*step.spread)[c]);
    after.offset.values.push_back((before.offset[c] - (*step.mean)[c]) / (*step.spread)[c]);
  }
}

void Runner::apply(const Erase& step) { erase(planes().image, step); }

void Runner::write(const Image& out) {
  if (options_.tables) return copy_through(image_, out, options_.tables);
  if (conversion_)
    return copy_as_floats(image_, out, conversion_->scale, conversion_->offset, options_.simd);
  if (result_ != image_.type) return copy_as_levels(image_, out, 1, options_.simd);
  copy(image_, out, options_.simd);
}

}  // namespace feedline::vision
