// Writes packed rows: their tokens, and the numbers that tell their documents apart.
#include <numeric>

#include "copy.h"

namespace feedline {
namespace {

// Row r is made of the pieces from cuts[r] to cuts[r + 1], and goes to out[slots[r]].
struct Layout {
  Shape slots, cuts, counts;
  char* out;
  npy_intp width, item;

  Layout(nb::handle out_array, nb::handle slots_array, nb::handle cuts_array, nb::handle counts_array)
      : slots(Indices(slots_array, "slots").copy()),
        cuts(Indices(cuts_array, "cuts").copy()),
        counts(Indices(counts_array, "counts").copy()) {
    PyArrayObject* array = plain_array(out_array, "out");
    require(PyArray_NDIM(array) == 2 && PyArray_ISCARRAY(array), "out must be a writable matrix");
    out = PyArray_BYTES(array), width = PyArray_DIM(array, 1), item = PyArray_ITEMSIZE(array);
    require(cuts.size() == slots.size() + 1 && cuts.front() == 0 && std::is_sorted(cuts.begin(), cuts.end()) &&
                cuts.back() == static_cast<npy_intp>(counts.size()),
            "cuts must rise from 0 to the number of pieces");
    for (size_t row = 0; row < slots.size(); ++row) {
      require(slots[row] >= 0 && slots[row] < PyArray_DIM(array, 0), "a slot is outside out");
      for (npy_intp piece = cuts[row], room = width; piece < cuts[row + 1]; room -= counts[piece++])
        require(counts[piece] >= 0 && counts[piece] <= room, "the pieces do not fit their row");
    }
  }

  char* row(size_t number) const { return out + slots[number] * width * item; }
  npy_intp bytes() const { return slots.size() * width * item; }
};

// Documents are short, and a loop of a fixed length is quicker than an exact one. So where the row
// has room, writing goes on to the end of a run, and the next piece or the padding covers that.
constexpr npy_intp kRun = 32;

void pack_numbers(nb::handle out, nb::handle slots, nb::handle cuts, nb::handle counts, bool positions) {
  const Layout layout(out, slots, cuts, counts);
  require(layout.item == sizeof(int32_t), "out must hold 32-bit integers");
  WithoutGil unlocked(layout.bytes());
  std::array<int32_t, kRun> ramp{};
  if (positions) std::iota(ramp.begin(), ramp.end(), 0);
  for (size_t row = 0; row < layout.slots.size(); ++row) {
    int32_t *at = reinterpret_cast<int32_t*>(layout.row(row)), *end = at + layout.width, segment = 0;
    for (npy_intp piece = layout.cuts[row]; piece < layout.cuts[row + 1]; ++piece) {
      const npy_intp count = layout.counts[piece];
      segment += count > 0;
      npy_intp done = 0;
      for (; done < count && done + kRun <= end - at; done += kRun) {
        const int32_t base = positions ? static_cast<int32_t>(done) : segment;
        for (npy_intp i = 0; i < kRun; ++i) at[done + i] = base + ramp[i];
      }
      for (; done < count; ++done) at[done] = positions ? static_cast<int32_t>(done) : segment;
      at += count;
    }
    std::fill(at, end, 0);
  }
}

struct Copy {
  const char* data;
  npy_intp count;
  bool ends;
};

void pack_tokens(nb::handle out, nb::handle slots, nb::handle cuts, nb::handle counts, nb::handle skips_array,
                 nb::handle values_array, nb::handle starts_array, nb::handle lengths_array,
                 nb::bytes eos_bytes, nb::bytes pad_bytes) {
  const Layout layout(out, slots, cuts, counts);
  const Indices skips(skips_array, "skips"), starts(starts_array, "starts"), lengths(lengths_array, "lengths");
  PyArrayObject* values = plain_array(values_array, "values");
  require(PyArray_NDIM(values) == 1 && PyArray_IS_C_CONTIGUOUS(values) &&
              same_dtype(PyArray_DESCR(values), PyArray_DESCR(raw(out))),
          "values must be flat, and of out's dtype");
  require(skips.size == static_cast<npy_intp>(layout.slots.size()) && starts.size == layout.cuts.back() &&
              lengths.size == starts.size,
          "there must be a skip for each row, and a start and a length for each piece");
  const Filler eos(eos_bytes), pad(pad_bytes);
  const npy_intp item = layout.item, size = PyArray_DIM(values, 0);
  const bool has_eos = eos.fits(item);
  require(pad.fits(item), "pad must hold one element's bytes");

  std::vector<Copy> copies(starts.size);
  for (npy_intp row = 0; row < skips.size; ++row) {
    int64_t skip = skips[row];
    for (npy_intp piece = layout.cuts[row]; piece < layout.cuts[row + 1]; ++piece, skip = 0) {
      const int64_t start = starts[piece], length = lengths[piece], count = layout.counts[piece];
      require(start >= 0 && length >= 0 && start <= size && length <= size - start && skip >= 0 &&
                  skip <= length && count <= length - skip + has_eos,
              "a piece lies outside its document");
      const bool ends = count > length - skip;
      copies[piece] = {PyArray_BYTES(values) + (start + skip) * item, count - ends, ends};
    }
  }
  WithoutGil unlocked(layout.bytes());
  for (size_t row = 0; row < layout.slots.size(); ++row) {
    char *at = layout.row(row), *end = at + layout.width * item;
    for (npy_intp piece = layout.cuts[row]; piece < layout.cuts[row + 1]; ++piece) {
      if (const size_t coming = piece + 12; coming < copies.size())
        prefetch(copies[coming].data, copies[coming].count * item);
      const Copy& copy = copies[piece];
      std::memcpy(at, copy.data, copy.count * item);
      at += copy.count * item;
      if (copy.ends) at = eos.put(at);
    }
    pad.fill(at, end - at);
  }
}

}  // namespace

void bind_packing(nb::module_& module) {
  module.def("pack_numbers", pack_numbers);
  module.def("pack_tokens", pack_tokens);
}

}  // namespace feedline
