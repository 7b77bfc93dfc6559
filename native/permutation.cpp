// Keyed permutations and random words, addressed by position.
// Saved states depend on every constant here: treat this file as a stored format.
#include "permutation.h"

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <unordered_map>

#include "arrays.h"
#include "hash.h"

namespace feedline {
namespace {

// A Feistel network on few values reaches only some orders, so small sizes use a table.
constexpr int64_t kTableLimit = 1024;
constexpr int kRoundPairs = 4;

// Fisher-Yates.
void permute_by_table(uint64_t key, int64_t size, int64_t* values, npy_intp count) {
  std::array<uint16_t, kTableLimit> table;
  std::iota(table.begin(), table.begin() + size, uint16_t{0});
  for (int64_t i = size - 1; i > 0; --i) std::swap(table[i], table[word(key, i) % (i + 1)]);
  for (npy_intp i = 0; i < count; ++i) values[i] = table[values[i]];
}

// A Feistel network on the grid high x 2^low_bits, the smallest that covers the size. Each round
// adds a hash of one coordinate to the other, so it is a bijection whatever the hash.
class Feistel {
 public:
  Feistel(uint64_t key, uint64_t size) : size_(size) {
    while (((size - 1) >> low_bits_ >> low_bits_) > 1) ++low_bits_;
    high_size_ = ((size - 1) >> low_bits_) + 1;
    for (int i = 0; i < 2 * kRoundPairs; ++i) keys_[i] = word(key, i);
  }

  void permute(int64_t* values, npy_intp count) const {
    // Round by round over a short run, so that the multiplications overlap.
    constexpr npy_intp kRun = 64;
    for (npy_intp first = 0; first < count; first += kRun) {
      const npy_intp last = std::min(count, first + kRun);
      for (int pair = 0; pair < kRoundPairs; ++pair)
        for (npy_intp i = first; i < last; ++i) values[i] = two_rounds(values[i], pair);
      // Cycle walking: a value in the grid's spare corner goes through again.
      for (npy_intp i = first; i < last; ++i)
        while (static_cast<uint64_t>(values[i]) >= size_)
          for (int pair = 0; pair < kRoundPairs; ++pair) values[i] = two_rounds(values[i], pair);
    }
  }

 private:
  static uint64_t hash32(uint64_t key, uint64_t x) {
    x = (x + key) * 0xbf58476d1ce4e5b9;
    return ((x ^ (x >> 32)) * 0x94d049bb133111eb) >> 32;
  }

  uint64_t two_rounds(uint64_t value, int pair) const {
    const uint64_t mask = (uint64_t{1} << low_bits_) - 1;
    uint64_t low = value & mask;
    uint64_t high = (value >> low_bits_) + ((hash32(keys_[2 * pair], low) * high_size_) >> 32);
    high = std::min(high, high - high_size_);  // modulo high_size_, by unsigned wrap-around
    low = (low + hash32(keys_[2 * pair + 1], high)) & mask;
    return high << low_bits_ | low;
  }

  uint64_t size_;
  int low_bits_ = 0;
  uint64_t high_size_;
  std::array<uint64_t, 2 * kRoundPairs> keys_;
};

nb::object permute(uint64_t key, int64_t size, nb::handle positions_array) {
  const Indices positions(positions_array, "positions");
  require(size >= 0, "size must not be negative");
  const auto [result, values] = Integers(positions.size);
  for (npy_intp i = 0; i < positions.size; ++i) {
    values[i] = positions[i];
    if (values[i] < 0 || values[i] >= size)
      throw nb::index_error(("position " + std::to_string(values[i]) + " is outside an order of " +
                             std::to_string(size)).c_str());
  }
  {
    WithoutGil unlocked(16 * positions.size);
    permute_in_place(key, size, values, positions.size);
  }
  return result;
}

nb::tuple permute_runs(const std::vector<uint64_t>& keys, nb::handle cuts_array,
                       nb::handle values_array) {
  const Shape cuts = Indices(cuts_array, "cuts").copy();
  const Indices values(values_array, "values");
  require(cuts.size() == keys.size() + 1 && cuts[0] >= 0 && std::is_sorted(cuts.begin(), cuts.end()) &&
              cuts.back() - cuts[0] == values.size,
          "cuts must rise by the number of values, with a run between them for each key");
  const Integers places(values.size), permuted(values.size);
  {
    WithoutGil unlocked(16 * values.size);
    for (size_t run = 0; run < keys.size(); ++run) {
      const int64_t first = cuts[run] - cuts[0], size = cuts[run + 1] - cuts[run];
      int64_t* const order = places.data + first;
      std::iota(order, order + size, int64_t{0});
      permute_in_place(keys[run], size, order, size);
      for (int64_t i = 0; i < size; ++i) {
        permuted.data[first + i] = values[first + order[i]];
        order[i] += cuts[run];
      }
    }
  }
  return nb::make_tuple(places.array, permuted.array);
}

nb::tuple split_bits(nb::handle values_array, int low_bits) {
  const Indices values(values_array, "values");
  require(low_bits > 0 && low_bits < 63, "low_bits must be from 1 to 62");
  const Integers which(values.size), low(values.size);
  std::vector<int64_t> highs;
  {
    WithoutGil unlocked(16 * values.size);
    // Few high parts occur, and they are nearly consecutive, so they seldom share a slot.
    std::array<std::pair<int64_t, int64_t>, 256> recent;
    recent.fill({0, -1});
    std::unordered_map<int64_t, int64_t> places;
    for (npy_intp i = 0; i < values.size; ++i) {
      const int64_t value = values[i], high = value >> low_bits;
      auto& slot = recent[high & 255];
      if (slot.first != high || slot.second < 0) {
        const auto [found, is_new] = places.try_emplace(high, highs.size());
        if (is_new) highs.push_back(high);
        slot = *found;
      }
      which.data[i] = slot.second;
      low.data[i] = value & ((int64_t{1} << low_bits) - 1);
    }
  }
  return nb::make_tuple(highs, which.array, low.array);
}

nb::object random_words(uint64_t key, nb::handle epochs_array, nb::handle positions_array,
                        npy_intp width) {
  const Indices epochs(epochs_array, "epochs"), positions(positions_array, "positions");
  require(epochs.size == positions.size, "epochs and positions must be equally long");
  const npy_intp shape[] = {positions.size, width};
  nb::object result = owned(PyArray_SimpleNew(2, shape, NPY_UINT64));
  auto* out = static_cast<uint64_t*>(PyArray_DATA(raw(result)));
  for (npy_intp i = 0; i < positions.size; ++i) {
    const uint64_t row_key = word(word(key, epochs[i]), positions[i]);
    for (npy_intp j = 0; j < width; ++j) *out++ = word(row_key, j);
  }
  return result;
}

}  // namespace

void permute_in_place(uint64_t key, int64_t size, int64_t* values, npy_intp count) {
  if (size <= kTableLimit)
    permute_by_table(key, size, values, count);
  else
    Feistel(key, size).permute(values, count);
}

void bind_permutation(nb::module_& module) {
  module.def("permute", permute);
  module.def("permute_runs", permute_runs);
  module.def("split_bits", split_bits);
  module.def("random_words", random_words);
}

}  // namespace feedline
