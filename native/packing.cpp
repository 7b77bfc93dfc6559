// Writes packed rows: their tokens, and the numbers that tell their documents apart.
#include "copy.h"
#include "widen.h"

namespace feedline {
namespace {

// Documents lie end to end on a line, divided by `offsets`. Each row shows a span of that line.
// Every index is read once and checked then, so no GIL is needed.
class Rows {
 public:
  Rows(nb::handle out_array, nb::handle slots, nb::handle spans_array, nb::handle offsets)
      : slots_(slots, "slots"), offsets_(offsets, "offsets") {
    PyArrayObject *out = plain_array(out_array, "out"), *spans = plain_array(spans_array, "spans");
    require(PyArray_NDIM(out) == 2 && PyArray_ISCARRAY(out), "out must be a writable matrix");
    require(PyArray_ISCARRAY_RO(spans) && PyArray_ISSIGNED(spans) && PyArray_ITEMSIZE(spans) == 8 &&
                PyArray_SIZE(spans) == 3 * slots_.size,
            "there must be three int64 of span for each slot");
    out_ = PyArray_BYTES(out), spans_ = static_cast<const int64_t*>(PyArray_DATA(spans));
    height_ = PyArray_DIM(out, 0), width = PyArray_DIM(out, 1), item = PyArray_ITEMSIZE(out);
  }

  npy_intp size() const { return slots_.size; }
  npy_intp documents() const { return offsets_.size - 1; }
  int64_t first_document(npy_intp row) const { return spans_[3 * row]; }

  char* out(npy_intp row) const {
    const int64_t slot = slots_[row];
    require(slot >= 0 && slot < height_, "a slot is outside out");
    return out_ + slot * width * item;
  }

  // Calls visit(document, skip, count, ends) for each piece that is not empty.
  template <typename Visit>
  void each_piece(npy_intp row, Visit visit) const {
    const Indices offsets = offsets_;
    int64_t document = spans_[3 * row], at = spans_[3 * row + 1];
    const int64_t stop = spans_[3 * row + 2], count = documents();
    require(document >= 0 && document < count && at >= 0 && at <= stop && stop - at <= width,
            "a span is out of range");
    for (int64_t begin = offsets[document], end; at < stop; ++document, begin = end) {
      require(document < count, "a span runs past the documents");
      end = offsets[document + 1];
      require(begin >= 0 && begin <= at && at <= end, "the offsets do not fit a span");
      const int64_t next = std::min(end, stop);
      if (next > at) visit(document, at - begin, next - at, next == end);
      at = next;
    }
  }

  npy_intp width, item;

 private:
  Indices slots_, offsets_;
  char* out_;
  const int64_t* spans_;
  npy_intp height_;
};

// Documents are short, and a loop of a fixed length is quicker than an exact one. So where there is
// room, writing goes on to the end of a run, and the next piece or the padding covers that.
constexpr npy_intp kRun = 32;

template <bool Positions>
void write_numbers(const Rows& rows) {
  for (npy_intp row = 0; row < rows.size(); ++row) {
    int32_t *at = reinterpret_cast<int32_t*>(rows.out(row)), *end = at + rows.width, segment = 0;
    rows.each_piece(row, [&](int64_t, int64_t, int64_t count, bool) {
      ++segment;
      int32_t done = 0;
      for (; done < count && done + kRun <= end - at; done += kRun)
        for (int32_t i = 0; i < kRun; ++i) at[done + i] = Positions ? done + i : segment;
      for (; done < count; ++done) at[done] = Positions ? done : segment;
      at += count;
    });
    std::fill(at, end, 0);
  }
}

void pack_numbers(nb::handle out, nb::handle slots, nb::handle spans, nb::handle offsets, bool positions) {
  const Rows rows(out, slots, spans, offsets);
  require(rows.item == sizeof(int32_t) && rows.width < 1 << 30, "out must hold 32-bit integers");
  WithoutGil unlocked(rows.size() * rows.width * rows.item);
  positions ? write_numbers<true>(rows) : write_numbers<false>(rows);
}

// What the place after a document's last value gets, if there is an `eos`.
enum Ending { kEos, kLastValue, kEosIfTrainedOn };

void pack_tokens(nb::handle out, nb::handle slots, nb::handle spans, nb::handle offsets,
                 nb::handle values_array, nb::handle starts_array, nb::bytes eos_bytes, nb::bytes pad_bytes,
                 nb::handle skips_array, int ending) {
  const Rows rows(out, slots, spans, offsets);
  const Indices starts(starts_array, "starts");
  std::optional<Indices> skips;
  if (!skips_array.is_none()) skips.emplace(skips_array, "skips");
  PyArrayObject* array = plain_array(values_array, "values");
  const bool is_int64 = PyArray_ISSIGNED(raw(out)) && rows.item == 8;
  const Widener widener = is_int64 ? widener_of(PyArray_DESCR(array)) : nullptr;
  require(PyArray_NDIM(array) == 1 && PyArray_IS_C_CONTIGUOUS(array) &&
              (widener || same_dtype(PyArray_DESCR(array), PyArray_DESCR(raw(out)))),
          "values must be flat, and of out's dtype");
  require(starts.size == rows.documents() && (!skips || skips->size == starts.size),
          "there must be a start for each document");
  require(ending >= kEos && ending <= kEosIfTrainedOn, "the ending is unknown");
  const Filler eos(eos_bytes), pad(pad_bytes);
  const npy_intp item = rows.item, stored = PyArray_ITEMSIZE(array), size = PyArray_DIM(array, 0);
  const char* const values = PyArray_BYTES(array);
  const bool has_eos = eos.fits(item), has_sign = PyArray_ISSIGNED(raw(out)) || PyArray_ISFLOAT(raw(out));
  const npy_intp sign_byte = NPY_BYTE_ORDER == NPY_LITTLE_ENDIAN ? item - 1 : 0;
  require(pad.fits(item), "pad must hold one element's bytes");

  const auto ask_for = [&](uint64_t document) {
    if (document >= static_cast<uint64_t>(starts.size)) return;
    if (const uint64_t start = starts[document]; start < static_cast<uint64_t>(size))
      prefetch(values + start * stored, 2 * kCacheLine);
  };
  const auto copy = [&](char* at, int64_t from, int64_t count) {
    if (widener) return widener(at, values + from * stored, count);
    std::memcpy(at, values + from * item, count * item);
    return at + count * item;
  };
  // The document's values lie from `start` up to `stop`.
  const auto put_ending = [&](char* at, int64_t start, int64_t stop) {
    if (ending == kEos) return eos.put(at);
    if (start == stop) return pad.put(at);
    copy(at, stop - 1, 1);
    const bool is_negative = has_sign && at[sign_byte] & 0x80;
    return ending == kEosIfTrainedOn && !is_negative ? eos.put(at) : at + item;
  };
  WithoutGil unlocked(rows.size() * rows.width * item);
  for (npy_intp row = 0; row < rows.size(); ++row) {
    char *at = rows.out(row), *end = at + rows.width * item;
    if (row + 1 < rows.size()) ask_for(rows.first_document(row + 1));
    // Documents that follow each other in memory are copied together.
    int64_t from = 0, pending = 0;
    const auto flush = [&] { at = copy(at, from, pending), pending = 0; };
    rows.each_piece(row, [&](int64_t document, int64_t skip, int64_t count, bool ends) {
      const int64_t start = starts[document], before = skips ? (*skips)[document] : 0;
      const int64_t tokens = count - (ends && has_eos);
      require(start >= 0 && start <= size && before >= 0 && before <= size - start &&
                  skip <= size - start - before && tokens <= size - start - before - skip,
              "a document lies outside the values");
      const int64_t first = start + before + skip;
      if (first != from + pending) flush(), from = first, ask_for(document + 12);
      pending += tokens;
      if (ends && has_eos) flush(), at = put_ending(at, start, first + tokens), from = 0;
    });
    flush();
    pad.fill(at, end - at);
  }
}

}  // namespace

void bind_packing(nb::module_& module) {
  module.def("pack_numbers", pack_numbers);
  module.def("pack_tokens", pack_tokens, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg(), nb::arg(), nb::arg().none() = nb::none(), nb::arg() = 0);
}

}  // namespace feedline
