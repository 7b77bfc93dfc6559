// Copies runs of rows out of source arrays into several batches at once.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "sources.h"

namespace feedline {
namespace {

using namespace nb::literals;

struct Run {
  const char* data;
  npy_intp count;
  const Block* source;
};

// Every index is read once and checked then, so the copy needs no GIL.
std::vector<Run> checked_runs(const Sources& sources, nb::handle which_array, const Indices& starts,
                              const Indices& lengths) {
  std::optional<Indices> which;
  if (!which_array.is_none()) which.emplace(which_array, "which");
  require((!which || which->size == starts.size) && lengths.size == starts.size,
          "which, starts and lengths must be equally long");
  std::vector<Run> runs(starts.size);
  for (npy_intp i = 0; i < starts.size; ++i) {
    const uint64_t part = which ? (*which)[i] : 0;
    if (part >= sources.blocks.size()) throw nb::index_error("which names no source");
    const Block& block = sources.blocks[part];
    const int64_t start = starts[i], count = lengths[i], rows = block.shape[0];
    if (start < 0 || count < 0 || start > rows || count > rows - start)
      refuse_rows(start, count, rows);
    runs[i] = {block.data + start * block.strides[0], static_cast<npy_intp>(count), &block};
  }
  return runs;
}

// Shuffled rows miss the cache, so each copy first asks for a row further on.
class RunCopier {
 public:
  RunCopier(const Sources& sources, const std::vector<Run>& runs, npy_intp mean_run_bytes,
            npy_intp output_bytes)
      : sources_(sources),
        runs_(runs),
        mover_(output_bytes),
        ahead_(std::clamp<npy_intp>(4096 / (mean_run_bytes + 1), 1, 16)) {}

  char* copy(char* out, size_t i) const {
    const Run& run = runs_[i];
    const npy_intp entry = sources_.entry_bytes, bytes = run.count * entry;
    if (!sources_.widener && sources_.contiguous && RowMover::suits(bytes)) {
      const Run& coming = runs_[std::min(i + ahead_, runs_.size() - 1)];
      mover_.move(out, run.data, bytes, coming.data, coming.count * entry);
      return out + bytes;
    }
    if (i + ahead_ < runs_.size()) {
      const Run& coming = runs_[i + ahead_];
      if (coming.source->dense_from <= 1)
        prefetch(coming.data, (sources_.contiguous ? coming.count : 1) * entry);
    }
    if (sources_.widener) return sources_.widener(out, run.data, bytes / sources_.item);
    if (!sources_.contiguous) return copy_entries(out, run.data, *run.source, 0, run.count);
    std::memcpy(out, run.data, bytes);
    return out + bytes;
  }

 private:
  const Sources& sources_;
  const std::vector<Run>& runs_;
  RowMover mover_;
  size_t ahead_;
};

nb::list gather(nb::tuple arrays, nb::handle which, nb::handle starts, nb::handle lengths,
                const Shape& cuts, nb::handle alloc, const std::optional<Shape>& widths,
                nb::bytes pad, bool pad_left, bool widen) {
  const Sources sources(arrays, widen);
  const std::vector<Run> runs =
      checked_runs(sources, which, {starts, "starts"}, {lengths, "lengths"});
  require_cuts(cuts, runs.size());
  const size_t batches = cuts.size() - 1;
  require(!widths || widths->size() == batches, "there must be one width per batch");
  const Filler filler(pad);
  const bool can_pad = filler.fits(sources.out_item);
  const npy_intp entry_bytes = sources.out_entry_bytes;

  Shape offsets(batches + 1, 0), entries(batches, 0);
  npy_intp bytes_read = 0;
  for (size_t b = 0; b < batches; ++b) {
    for (npy_intp i = cuts[b]; i < cuts[b + 1]; ++i) {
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
    offsets[b + 1] = after(offsets[b], bytes);
  }

  const nb::object buffer = allocate(alloc, offsets.back());
  char* const base = PyArray_BYTES(raw(buffer));
  nb::list result;
  Shape shape = sources.batch_shape(widths ? 2 : 1);
  for (size_t b = 0; b < batches; ++b) {
    shape[0] = widths ? cuts[b + 1] - cuts[b] : entries[b];
    if (widths) shape[1] = (*widths)[b];
    result.append(sources.batch(buffer, base + offsets[b], shape));
  }

  {
    WithoutGil unlocked(offsets.back() + 8 * cuts.back());
    const RunCopier copier(sources, runs, bytes_read / std::max<npy_intp>(cuts.back(), 1),
                           offsets.back());
    for (size_t b = 0; b < batches; ++b) {
      char* out = base + offsets[b];
      for (npy_intp i = cuts[b]; i < cuts[b + 1]; ++i) {
        const npy_intp margin = widths ? ((*widths)[b] - runs[i].count) * entry_bytes : 0;
        out = pad_left ? copier.copy(filler.fill(out, margin), i)
                       : filler.fill(copier.copy(out, i), margin);
      }
    }
  }
  return result;
}

nb::list gather_strings(nb::tuple arrays, nb::handle which, nb::handle starts, nb::handle lengths,
                        bool decode) {
  const Sources sources(arrays, false);
  require(sources.contiguous, "strings are read only from contiguous arrays");
  const std::vector<Run> runs =
      checked_runs(sources, which, {starts, "starts"}, {lengths, "lengths"});
  nb::list strings;
  for (size_t i = 0; i < runs.size(); ++i) {
    if (i + 8 < runs.size())
      prefetch(runs[i + 8].data, std::min(runs[i + 8].count, 4 * kCacheLine));
    const npy_intp bytes = runs[i].count * sources.entry_bytes;
    strings.append(owned(decode ? PyUnicode_DecodeUTF8(runs[i].data, bytes, "surrogatepass")
                                : PyBytes_FromStringAndSize(runs[i].data, bytes)));
  }
  return strings;
}

}  // namespace

void bind_gather(nb::module_& module) {
  module.def("gather", gather, "arrays"_a, "which"_a.none(), "starts"_a, "lengths"_a, "cuts"_a,
             "alloc"_a, "widths"_a = nb::none(), "pad"_a = nb::bytes(""), "pad_left"_a = false,
             "widen"_a = false);
  module.def("gather_strings", gather_strings, "arrays"_a, "which"_a.none(), "starts"_a,
             "lengths"_a, "decode"_a);
}

}  // namespace feedline
