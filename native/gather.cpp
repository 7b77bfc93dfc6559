// Copies rows, or runs of rows, out of source arrays into several batches at once.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "copy.h"
#include "widen.h"

namespace feedline {
namespace {

using namespace nb::literals;

struct Run {
  const char* data;
  npy_intp count;
  const Block* source;
};

// Arrays that agree in dtype and in every axis but the first.
struct Sources {
  std::vector<Block> blocks;
  PyArray_Descr* dtype = nullptr;
  Shape entry_shape;
  npy_intp entry_bytes = 0;
  bool contiguous = true;

  explicit Sources(const nb::tuple& arrays) {
    require(arrays.size() > 0, "there must be at least one source");
    for (nb::handle value : arrays) {
      PyArrayObject* array = plain_array(value, "a source");
      require(PyArray_NDIM(array) > 0, "a source must have at least one axis");
      const Block& block = blocks.emplace_back(array);
      const Shape shape(block.shape.begin() + 1, block.shape.end());
      if (!dtype) {
        dtype = PyArray_DESCR(array);
        entry_shape = shape;
        entry_bytes = block.bytes_from(1);
      }
      require(same_dtype(dtype, PyArray_DESCR(array)) && shape == entry_shape,
              "the sources must agree in dtype and row shape");
      contiguous = contiguous && block.dense_from == 0;
    }
  }
};

// Which rows are wanted. Every index is read once and checked then, so no GIL is needed.
class Wanted {
 public:
  Wanted(const Sources& sources, nb::handle which, nb::handle starts, nb::handle lengths)
      : blocks_(sources.blocks.data()), sources_(sources.blocks.size()), starts_(starts, "starts") {
    if (!which.is_none()) which_.emplace(which, "which");
    if (!lengths.is_none()) lengths_.emplace(lengths, "lengths");
    require((!which_ || which_->size == size()) && (!lengths_ || lengths_->size == size()),
            "which, starts and lengths must be equally long");
  }

  npy_intp size() const { return starts_.size; }

  Run operator[](npy_intp i) const {
    const uint64_t part = which_ ? (*which_)[i] : 0;
    if (part >= sources_) throw nb::index_error("which names no source");
    const Block& block = blocks_[part];
    const int64_t start = starts_[i], count = lengths_ ? (*lengths_)[i] : 1, rows = block.shape[0];
    if (start < 0 || count < 0 || start > rows || count > rows - start) refuse(start, count, rows);
    return {block.data + start * block.strides[0], static_cast<npy_intp>(count), &block};
  }

 private:
  [[noreturn]] static void refuse(int64_t start, int64_t count, int64_t rows) {
    throw nb::index_error(("cannot read " + std::to_string(count) + " rows at " +
                           std::to_string(start) + " from an array of " + std::to_string(rows)).c_str());
  }

  const Block* blocks_;
  size_t sources_;
  Indices starts_;
  std::optional<Indices> which_, lengths_;
};

// Single numbers: a short run of addresses first, so that their cache misses overlap.
template <size_t Size>
void copy_numbers(char* out, const Wanted wanted, npy_intp first, npy_intp last) {
  constexpr npy_intp kRun = 32;
  const char* places[kRun];
  for (; first < last; first += kRun, out += kRun * Size) {
    const npy_intp count = std::min(kRun, last - first);
    for (npy_intp i = 0; i < count; ++i) prefetch(places[i] = wanted[first + i].data, 1);
    for (npy_intp i = 0; i < count; ++i) std::memcpy(out + i * Size, places[i], Size);
  }
}

auto number_copier(const Sources& sources) {
  const npy_intp size = sources.entry_shape.empty() ? sources.entry_bytes : 0;
  return size == 8   ? copy_numbers<8>
         : size == 4 ? copy_numbers<4>
         : size == 2 ? copy_numbers<2>
         : size == 1 ? copy_numbers<1>
                     : nullptr;
}

// Shuffled rows miss the cache, so each copy first asks for a row further on.
class RunCopier {
 public:
  RunCopier(const Sources& sources, const std::vector<Run>& runs, Widener widener,
            npy_intp mean_run_bytes, npy_intp output_bytes)
      : sources_(sources),
        runs_(runs),
        widener_(widener),
        mover_(output_bytes),
        ahead_(std::clamp<npy_intp>(4096 / (mean_run_bytes + 1), 1, 16)) {}

  // Runs `first` up to `last`, where every run is one row and `RowMover` suits it.
  void copy_rows(char* out, size_t first, size_t last) const {
    mover_.move_equal(out, sources_.entry_bytes, first, last, runs_.size(),
                      [this](size_t i) { return runs_[i].data; });
  }

  char* copy(char* out, size_t i) const {
    const Run& run = runs_[i];
    const npy_intp entry = sources_.entry_bytes, bytes = run.count * entry;
    if (!widener_ && sources_.contiguous && RowMover::suits(bytes)) {
      const Run& coming = runs_[std::min(i + ahead_, runs_.size() - 1)];
      mover_.move(out, run.data, bytes, coming.data, coming.count * entry);
      return out + bytes;
    }
    if (i + ahead_ < runs_.size()) {
      const Run& coming = runs_[i + ahead_];
      if (coming.source->dense_from <= 1)
        prefetch(coming.data, (sources_.contiguous ? coming.count : 1) * entry);
    }
    if (widener_) return widener_(out, run.data, bytes / run.source->item);
    if (!sources_.contiguous) return copy_entries(out, run.data, *run.source, 0, run.count);
    std::memcpy(out, run.data, bytes);
    return out + bytes;
  }

 private:
  const Sources& sources_;
  const std::vector<Run>& runs_;
  Widener widener_;
  RowMover mover_;
  size_t ahead_;
};

nb::list gather(nb::tuple arrays, nb::handle which, nb::handle starts, nb::handle lengths,
                const Shape& cuts, nb::handle alloc, const std::optional<Shape>& widths,
                nb::bytes pad, bool pad_left, bool widen) {
  const Sources sources(arrays);
  const Wanted wanted(sources, which, starts, lengths);
  const Widener widener = widen ? widener_of(sources.dtype) : nullptr;
  require(!widen || (widener && sources.contiguous), "only contiguous narrow integers are widened");
  const npy_intp item = widen ? sizeof(int64_t) : sources.blocks[0].item;
  const npy_intp entry_bytes = times(sources.entry_bytes, item / sources.blocks[0].item);
  const bool are_rows = lengths.is_none() && !widths && !widen;
  const bool are_long_rows = are_rows && sources.contiguous && RowMover::suits(entry_bytes);
  const auto copy_each_number = are_rows ? number_copier(sources) : nullptr;
  std::vector<Run> runs(copy_each_number ? 0 : wanted.size());
  for (size_t i = 0; i < runs.size(); ++i) runs[i] = wanted[i];
  require(!cuts.empty() && cuts.front() == 0 && std::is_sorted(cuts.begin(), cuts.end()) &&
              cuts.back() == wanted.size(),
          "cuts must rise from 0 to the number of rows");
  const size_t batches = cuts.size() - 1;
  require(!widths || widths->size() == batches, "there must be one width per batch");
  const Filler filler(pad);
  const bool can_pad = filler.fits(item);

  // Batches lie in one buffer, each on its own cache line.
  Shape offsets(batches + 1, 0), entries(batches, 0);
  npy_intp bytes_read = 0;
  for (size_t b = 0; b < batches; ++b) {
    if (copy_each_number) entries[b] = cuts[b + 1] - cuts[b];
    for (npy_intp i = cuts[b]; !copy_each_number && i < cuts[b + 1]; ++i) {
      entries[b] = plus(entries[b], runs[i].count);
      if (!widths) continue;
      require(runs[i].count <= (*widths)[b], "a row is longer than its batch's width");
      require(can_pad || runs[i].count == (*widths)[b], "pad must hold one element's bytes");
    }
    npy_intp bytes = times(entries[b], entry_bytes);
    bytes_read = plus(bytes_read, bytes);
    if (widths) {
      require((*widths)[b] >= 0, "a width must not be negative");
      bytes = times(times((*widths)[b], entry_bytes), cuts[b + 1] - cuts[b]);
    }
    offsets[b + 1] = plus(plus(offsets[b], bytes), kCacheLine - 1) / kCacheLine * kCacheLine;
  }

  const nb::object dtype = widen ? owned(reinterpret_cast<PyObject*>(PyArray_DescrFromType(NPY_INT64)))
                                 : nb::borrow(reinterpret_cast<PyObject*>(sources.dtype));
  const nb::object buffer = allocate(alloc, offsets.back());
  char* const base = PyArray_BYTES(raw(buffer));
  nb::list result;
  Shape shape(widths ? 2 : 1);
  shape.insert(shape.end(), sources.entry_shape.begin(), sources.entry_shape.end());
  for (size_t b = 0; b < batches; ++b) {
    shape[0] = widths ? cuts[b + 1] - cuts[b] : entries[b];
    if (widths) shape[1] = (*widths)[b];
    result.append(view(buffer, base + offsets[b], reinterpret_cast<PyArray_Descr*>(dtype.ptr()), shape));
  }

  {
    WithoutGil unlocked(offsets.back() + 8 * wanted.size());
    const RunCopier copier(sources, runs, widener, bytes_read / std::max<npy_intp>(cuts.back(), 1),
                           offsets.back());
    for (size_t b = 0; b < batches; ++b) {
      char* out = base + offsets[b];
      if (copy_each_number) {
        copy_each_number(out, wanted, cuts[b], cuts[b + 1]);
      } else if (are_long_rows) {
        copier.copy_rows(out, cuts[b], cuts[b + 1]);
      } else {
        for (npy_intp i = cuts[b]; i < cuts[b + 1]; ++i) {
          const npy_intp margin = widths ? ((*widths)[b] - runs[i].count) * entry_bytes : 0;
          out = pad_left ? copier.copy(filler.fill(out, margin), i)
                         : filler.fill(copier.copy(out, i), margin);
        }
      }
    }
  }
  return result;
}

}  // namespace

void bind_gather(nb::module_& module) {
  module.def("gather", gather, "arrays"_a, "which"_a.none(), "starts"_a, "lengths"_a.none(),
             "cuts"_a, "alloc"_a, "widths"_a = nb::none(), "pad"_a = nb::bytes(""),
             "pad_left"_a = false, "widen"_a = false);
}

}  // namespace feedline
