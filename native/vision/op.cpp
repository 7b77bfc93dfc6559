// The operations that hold others, and the amounts of adjustments.
#include "op.h"

#include <numeric>

namespace feedline::vision {
namespace {

Op compose(const Spec& spec) {
  const double p = spec.number("p");
  return [p, ops = spec.children()](Steps& steps, Random random) {
    if (random.uniform() >= p) return;
    for (const Op& op : ops) op(steps, random.branch());
  };
}

// Picks `count` of its operations by weight, and applies them in the order of picking.
Op choose(const Spec& spec) {
  const std::vector<Op> ops = spec.children();
  const std::vector<double> weights = spec.numbers("weights");
  if (weights.size() != ops.size()) throw nanobind::value_error("each operation needs a weight");
  const int count = spec.whole("count");
  const bool replaces = spec.flag("replace");
  return [=](Steps& steps, Random random) {
    std::vector<double> left = weights;
    for (int i = 0; i < count; ++i) {
      double point = random.uniform() * std::accumulate(left.begin(), left.end(), 0.0);
      size_t picked = 0;
      while (picked + 1 < left.size() && (point -= left[picked]) >= 0) ++picked;
      if (!replaces) left[picked] = 0;
      ops[picked](steps, random.branch());
    }
  };
}

}  // namespace

std::vector<Op> Spec::children() const {
  std::vector<Op> ops;
  for (nanobind::handle child : dict_["ops"]) ops.push_back(make_op(child));
  return ops;
}

Op make_op(nanobind::handle dict) {
  const Spec spec(dict);
  const std::string kind = spec.text("kind");
  if (kind == "compose") return compose(spec);
  if (kind == "choose") return choose(spec);
  if (Op op = make_geometry_op(kind, spec)) return op;
  if (Op op = make_colour_op(kind, spec)) return op;
  throw nanobind::value_error(("no operation is called " + kind).c_str());
}

Amount::Amount(const Spec& spec)
    : limits_(spec.range("limits")),
      scale_(spec.number("scale")),
      offset_(spec.number("offset")),
      is_whole_(spec.flag("whole")),
      is_signed_(spec.flag("signed")) {
  if (spec.has("values"))
    values_ = spec.numbers("values");
  else
    levels_ = spec.range("levels");
  if (spec.has("normal")) normal_ = spec.range("normal");
}

double Amount::draw(Random& random, double unit) const {
  const auto within = [](double value, Range range) {
    return std::min(std::max(value, range.low), range.high);
  };
  const auto [mean, spread] = normal_;
  const double level = !values_.empty() ? values_[random.below(values_.size())]
                       : spread > 0     ? within(mean + spread * random.normal(), levels_)
                                        : random.uniform(levels_);
  const double change = is_whole_ ? std::trunc(scale_ * unit * level) : scale_ * unit * level;
  return within(offset_ + (is_signed_ && random.uniform() < 0.5 ? -change : change), limits_);
}

}  // namespace feedline::vision
