// Finds rows in blocks, and shuffles rows a few blocks at a time.
// Saved states depend on the order that `shuffle_blocks` gives.
#include <algorithm>
#include <array>

#include "permutation.h"

namespace feedline {
namespace {

constexpr npy_intp kMostLanes = 64;

// Rising bounds, where stretch s holds the values from bounds[s] up to bounds[s + 1].
class Stretches {
 public:
  Stretches(nb::handle bounds, const char* name) : bounds_(bounds, name) {
    require(bounds_.size > 1, "there must be at least two bounds");
  }

  npy_intp size() const { return bounds_.size - 1; }
  int64_t start(npy_intp s) const { return bounds_[s]; }
  bool holds(npy_intp s, int64_t value) const { return start(s) <= value && value < start(s + 1); }

  // Finds each value's stretch. The searches go in step and have no branches, so that they overlap.
  void find(const int64_t* values, int64_t* found, npy_intp count) const {
    constexpr npy_intp kRun = 16;
    for (npy_intp first = 0; first < count; first += kRun) {
      const npy_intp last = std::min(count, first + kRun);
      std::fill(found + first, found + last, 0);
      for (npy_intp left = size(); left > 1; left -= left / 2)
        for (npy_intp i = first; i < last; ++i)
          found[i] += left / 2 & -npy_intp{start(found[i] + left / 2) <= values[i]};
      for (npy_intp i = first; i < last; ++i)
        if (!holds(found[i], values[i]))
          throw nb::index_error(("row " + std::to_string(values[i]) + " is in no block").c_str());
    }
  }

  // For a value that most likely lies in the stretch `guess`.
  int64_t find(int64_t value, int64_t guess) const {
    if (!holds(guess, value)) find(&value, &guess, 1);
    return guess;
  }

 private:
  Indices bounds_;
};

nb::tuple locate(nb::handle firsts, nb::handle ids_array) {
  const Stretches blocks(firsts, "firsts");
  const Indices ids(ids_array, "ids");
  const Integers which(ids.size), rows(ids.size);
  Shape used;
  {
    WithoutGil unlocked(16 * ids.size);
    for (npy_intp i = 0; i < ids.size; ++i) rows.data[i] = ids[i];
    blocks.find(rows.data, which.data, ids.size);
    for (npy_intp i = 0; i < ids.size; ++i) rows.data[i] -= blocks.start(which.data[i]);
    if (blocks.size() > 64 * ids.size) {  // A table with an entry for each block would cost more.
      used.assign(which.data, which.data + ids.size);
      std::sort(used.begin(), used.end());
      used.erase(std::unique(used.begin(), used.end()), used.end());
      for (npy_intp i = 0; i < ids.size; ++i)
        which.data[i] = std::lower_bound(used.begin(), used.end(), which.data[i]) - used.begin();
    } else {
      Shape ranks(blocks.size(), -1);
      for (npy_intp i = 0; i < ids.size; ++i) ranks[which.data[i]] = 0;
      for (npy_intp block = 0; block < blocks.size(); ++block)
        if (ranks[block] == 0) ranks[block] = used.size(), used.push_back(block);
      for (npy_intp i = 0; i < ids.size; ++i) which.data[i] = ranks[which.data[i]];
    }
  }
  nb::list numbers;
  for (const npy_intp block : used) numbers.append(block);
  return nb::make_tuple(numbers, which.array, rows.array);
}

// Places that are next to each other in a lane's list, and lie in one window.
struct Run {
  npy_intp first;
  int64_t start, size;
  uint64_t key;
};

nb::object shuffle_blocks(nb::handle positions_array, nb::handle lane_starts, nb::handle cuts,
                          nb::handle firsts, nb::handle shifts_array, nb::handle key_of) {
  const Indices given(positions_array, "positions"), shifts(shifts_array, "shifts");
  const Stretches lanes(lane_starts, "lane_starts"), windows(cuts, "cuts"),
      blocks(firsts, "firsts");
  int bits = 0;
  while (npy_intp{1} << bits < lanes.size()) ++bits;
  require(npy_intp{1} << bits == lanes.size() && lanes.size() <= kMostLanes,
          "the number of lanes must be a power of two, up to 64");
  require(shifts.size == blocks.size(), "there must be one shift for each block");
  const npy_intp count = given.size, mask = lanes.size() - 1;
  const Integers ids(count);
  int64_t* const positions = ids.data;  // Each becomes its id at the end.
  std::vector<int64_t> places(count);
  std::array<npy_intp, kMostLanes + 1> next{};
  std::vector<Run> runs;
  {
    // The places are listed lane by lane, which puts those of one window next to each other.
    WithoutGil unlocked(16 * count);
    for (npy_intp i = 0; i < count; ++i) ++next[((positions[i] = given[i]) & mask) + 1];
    for (npy_intp lane = 0; lane <= mask; ++lane) next[lane + 1] += next[lane];
    auto ends = next;
    for (npy_intp i = 0; i < count; ++i) {
      const int64_t lane = positions[i] & mask, depth = positions[i] >> bits;
      if (depth < 0 || depth >= lanes.start(lane + 1) - lanes.start(lane))
        throw nb::index_error("a position is outside the order");
      places[ends[lane]++] = lanes.start(lane) + depth;
    }
    for (int64_t i = 0, window = 0; i < count;) {
      window = windows.find(places[i], window);
      const int64_t start = windows.start(window), stop = windows.start(window + 1);
      runs.push_back({static_cast<npy_intp>(i), start, stop - start, 0});
      do places[i++] -= start;
      while (i < count && start <= places[i] && places[i] < stop);
    }
  }
  for (Run& run : runs) run.key = nb::cast<uint64_t>(key_of(run.start));
  {
    WithoutGil unlocked(16 * count);
    int64_t block = 0;
    for (size_t r = 0; r < runs.size(); ++r) {
      const auto [first, start, size, key] = runs[r];
      const npy_intp last = r + 1 < runs.size() ? runs[r + 1].first : count;
      permute_in_place(key, size, places.data() + first, last - first);
      for (npy_intp i = first; i < last; ++i) {
        block = blocks.find(start + places[i], block);
        places[i] += start + shifts[block];
      }
    }
    for (npy_intp i = 0; i < count; ++i) ids.data[i] = places[next[positions[i] & mask]++];
  }
  return ids.array;
}

}  // namespace

void bind_blocks(nb::module_& module) {
  module.def("locate", locate);
  module.def("shuffle_blocks", shuffle_blocks);
}

}  // namespace feedline
