// Decides which whole documents each packed row holds.
// Saved states depend on the outcome, as on a stored format.
#include <algorithm>
#include <numeric>
#include <set>

#include "arrays.h"

namespace feedline {
namespace {

// Each document goes into the fullest row that has room for it, the longest documents first.
Shape best_fit_rows(const Shape& lengths, npy_intp capacity) {
  Shape firsts(capacity + 2, 0), by_length(lengths.size());
  for (npy_intp length : lengths) ++firsts[capacity - length + 1];
  std::partial_sum(firsts.begin(), firsts.end(), firsts.begin());
  for (size_t d = 0; d < lengths.size(); ++d) by_length[firsts[capacity - lengths[d]]++] = d;

  // The rows with the same room form a chain.
  Shape rows(lengths.size(), -1), latest(capacity + 1, -1), earlier;
  std::set<npy_intp> rooms;
  for (npy_intp document : by_length) {
    if (lengths[document] == 0) break;
    npy_intp room = capacity, row = earlier.size();
    if (const auto found = rooms.lower_bound(lengths[document]); found != rooms.end()) {
      room = *found, row = latest[room];
      if ((latest[room] = earlier[row]) < 0) rooms.erase(found);
    } else {
      earlier.push_back(-1);
    }
    rows[document] = row;
    room -= lengths[document];
    if ((earlier[row] = latest[room]) < 0) rooms.insert(room);
    latest[room] = row;
  }
  return rows;
}

nb::tuple best_fit(nb::handle lengths_array, npy_intp capacity) {
  const Shape lengths = Indices(lengths_array, "lengths").copy();
  require(capacity > 0 && capacity <= 1 << 30, "the capacity is out of range");
  for (npy_intp length : lengths) require(length >= 0 && length <= capacity, "a length is out of range");
  Shape rows, firsts(1, 0);
  {
    WithoutGil unlocked(64 * lengths.size());
    rows = best_fit_rows(lengths, capacity);
    // Rows are numbered by their first document, so that their order says nothing of lengths.
    Shape numbers(lengths.size(), -1);
    for (npy_intp& row : rows) {
      if (row < 0) continue;
      if (numbers[row] < 0) numbers[row] = firsts.size() - 1, firsts.push_back(0);
      ++firsts[(row = numbers[row]) + 1];
    }
    std::partial_sum(firsts.begin(), firsts.end(), firsts.begin());
  }
  const Integers documents(firsts.back()), cuts(firsts.size());
  std::copy(firsts.begin(), firsts.end(), cuts.data);
  for (size_t d = 0; d < rows.size(); ++d)
    if (rows[d] >= 0) documents.data[firsts[rows[d]]++] = d;
  return nb::make_tuple(documents.array, cuts.array);
}

}  // namespace

void bind_fitting(nb::module_& module) { module.def("best_fit", best_fit); }

}  // namespace feedline
