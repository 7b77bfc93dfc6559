// Which source stands at each position of a mix. Saved states depend on it, as on a stored format.
//
// The sources are halved again and again. At each fork the positions are cut into as many equal
// strata as the smaller half has rows, and it takes one position in each. So no stretch of the
// epoch is far from the quotas. The place within a stratum moves on by an irrational step, so no
// pattern repeats with the period of a number of ranks.
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <iterator>

#include "arrays.h"
#include "hash.h"

namespace feedline {
namespace {

// The fractions of the golden ratio and of the roots of 2, 3, 7, 11 and 13.
constexpr uint64_t kSteps[] = {kGolden,            0x6a09e667f3bcc909, 0xbb67ae8584caa73b,
                               0xa54ff53a5f1d36f1, 0x510e527fade682d1, 0x9b05688c2b3e6c1f};
constexpr uint64_t kRun = 8, kRunStep = 0x5be0cd19137e2179;  // and of the root of 19

// The upper 64 bits of a * b. Not every compiler has 128-bit integers.
uint64_t high_product(uint64_t a, uint64_t b) {
  constexpr uint64_t kLow = 0xffffffff;
  const uint64_t middle = (a >> 32) * (b & kLow) + ((a & kLow) * (b & kLow) >> 32);
  return (a >> 32) * (b >> 32) + (middle >> 32) + (((a & kLow) * (b >> 32) + (middle & kLow)) >> 32);
}

// a * b / c, rounded down, or up if `up`. Both c and the result are under 2^63.
uint64_t scaled(uint64_t a, uint64_t b, uint64_t c, bool up = false) {
  uint64_t low = a * b, rest = high_product(a, b);
  if (rest == 0) return low / c + (up && low % c);
  for (int bit = 0; bit < 64; ++bit) {  // long division, whose quotient moves into `low`
    rest = rest << 1 | low >> 63;
    low = low << 1 | (rest >= c);
    if (rest >= c) rest -= c;
  }
  return low + (up && rest);
}

struct Fork {
  uint64_t rare, all, first_fraction, step;

  // How many of the rare half's rows stand before the place, and whether one stands on it.
  std::pair<uint64_t, bool> at(uint64_t place) const {
    if (rare == 0) return {0, false};
    const uint64_t stratum = scaled(place, rare, all);
    const uint64_t start = scaled(stratum, all, rare, true), stop = scaled(stratum + 1, all, rare, true);
    const uint64_t chosen = start + high_product(first_fraction + stratum * step, stop - start);
    return {stratum + (place > chosen), place == chosen};
  }
};

// The sources from `low` up to `high`, and how they are halved.
struct Split {
  size_t middle;
  Fork fork;
  bool left_is_rare;

  Split(uint64_t key, const Shape& firsts, size_t low, size_t high, size_t depth) : middle((low + high) / 2) {
    const uint64_t left = firsts[middle] - firsts[low], all = firsts[high] - firsts[low];
    fork = {std::min(left, all - left), all, word(key, middle), kSteps[depth % std::size(kSteps)]};
    left_is_rare = left == fork.rare;
  }
};

Shape firsts_of(const Shape& quotas) {
  Shape firsts(quotas.size() + 1, 0);
  for (size_t s = 0; s < quotas.size(); ++s) {
    require(quotas[s] >= 0, "a quota must not be negative");
    firsts[s + 1] = plus(firsts[s], quotas[s]);
  }
  return firsts;
}

// The source at a position, and how many of its rows stand before it, which is most of the work.
template <bool kCounts>
std::pair<size_t, uint64_t> place_of(uint64_t key, const Shape& firsts, uint64_t position) {
  const uint64_t size = firsts.back();
  if (position >= size) throw nb::index_error("a position is outside the mix");
  // Strata of unequal lengths would still favour some ranks, so each run is rotated.
  uint64_t start = position / kRun * kRun, stop = std::min(start + kRun, size);
  uint64_t turn = start + ((key + position / kRun * kRunStep) >> 61) % (stop - start);
  uint64_t place = turn + position - start;
  const bool wrapped = place >= stop;
  if (wrapped) place -= stop - start;
  // The place and the run's edges go down the tree, and end as counts of one source's rows.
  size_t low = 0, high = firsts.size() - 1;
  for (size_t depth = 0; high - low > 1; ++depth) {
    const Split split(key, firsts, low, high, depth);
    const auto [before, is_rare] = split.fork.at(place);
    place = is_rare ? before : place - before;
    if constexpr (kCounts) {
      for (uint64_t* edge : {&turn, wrapped ? &stop : &start}) {
        const uint64_t rare = split.fork.at(*edge).first;
        *edge = is_rare ? rare : *edge - rare;
      }
    }
    (is_rare == split.left_is_rare ? high : low) = split.middle;
  }
  return {low, place + (wrapped ? stop : start) - turn};
}

nb::tuple mix_places(uint64_t key, const Shape& quotas, nb::handle positions_array) {
  const Indices positions(positions_array, "positions");
  const Shape firsts = firsts_of(quotas);
  const Integers sources(positions.size), places(positions.size);
  for (npy_intp i = 0; i < positions.size; ++i) {
    const auto [source, place] = place_of<true>(key, firsts, positions[i]);
    sources.data[i] = source, places.data[i] = place;
  }
  return nb::make_tuple(sources.array, places.array);
}

nb::object mix_sources(uint64_t key, const Shape& quotas, nb::handle positions_array) {
  const Indices positions(positions_array, "positions");
  const Shape firsts = firsts_of(quotas);
  const Integers sources(positions.size);
  {
    const WithoutGil unlocked(64 * positions.size);
    for (npy_intp i = 0; i < positions.size; ++i) sources.data[i] = place_of<false>(key, firsts, positions[i]).first;
  }
  return sources.array;
}

// Shares out the rows that stand before the edge of a run.
void count_before(uint64_t key, const Shape& firsts, size_t low, size_t high, size_t depth, uint64_t edge,
                  int64_t* counts) {
  if (high - low == 1) {
    counts[low] = edge;
    return;
  }
  const Split split(key, firsts, low, high, depth);
  const uint64_t rare = split.fork.at(edge).first, left = split.left_is_rare ? rare : edge - rare;
  count_before(key, firsts, low, split.middle, depth + 1, left, counts);
  count_before(key, firsts, split.middle, high, depth + 1, edge - left, counts);
}

nb::object mix_counts(uint64_t key, const Shape& quotas, uint64_t position) {
  const Shape firsts = firsts_of(quotas);
  if (position >= uint64_t(firsts.back())) throw nb::index_error("a position is outside the mix");
  const Integers counts(quotas.size());
  const uint64_t edge = position / kRun * kRun;
  count_before(key, firsts, 0, quotas.size(), 0, edge, counts.data);
  for (uint64_t at = edge; at < position; ++at) ++counts.data[place_of<false>(key, firsts, at).first];
  return counts.array;
}

}  // namespace

void bind_mixing(nb::module_& module) {
  module.def("mix_places", mix_places);
  module.def("mix_sources", mix_sources);
  module.def("mix_counts", mix_counts);
}

}  // namespace feedline
