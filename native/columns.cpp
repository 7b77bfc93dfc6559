// Copies the same rows out of many columns at once.
#include <nanobind/stl/vector.h>

#include <cstdlib>
#include <utility>

#include "sources.h"

namespace feedline {
namespace {

using namespace nb::literals;

// So many rows of a table stay in the first cache while each of their columns is copied.
constexpr npy_intp kTile = 64;

// One row of one of a column's arrays.
struct Place {
  int64_t part, row;
};

// Where one of a column's arrays begins, and how far apart its rows lie.
struct Line {
  const char* data;
  npy_intp stride;
};

// Calls `copy` with the size of a number as a constant, which makes each copy one move.
template <typename Copy>
void with_size(npy_intp size, Copy copy) {
  switch (size) {
    case 1: return copy(std::integral_constant<size_t, 1>());
    case 2: return copy(std::integral_constant<size_t, 2>());
    case 4: return copy(std::integral_constant<size_t, 4>());
    case 8: return copy(std::integral_constant<size_t, 8>());
  }
}

bool is_number_size(npy_intp size) { return size == 1 || size == 2 || size == 4 || size == 8; }

struct Column : Sources {
  std::vector<Line> lines;
  std::vector<char*> outs;  // one for each batch
  npy_intp out_bytes = 0;
  std::optional<npy_intp> offset_in_record;

  Column(nb::handle arrays, bool widen) : Sources(arrays, widen) {
    lines.reserve(blocks.size());
    for (const Block& block : blocks) lines.push_back({block.data, block.strides[0]});
  }

  bool holds_numbers() const { return blocks[0].shape.size() == 1 && is_number_size(item); }

  const char* at(Place place) const {
    return lines[place.part].data + place.row * lines[place.part].stride;
  }

  // Each column has its own buffer, so that keeping a batch's labels does not keep its images.
  nb::list make_batches(const Shape& cuts, nb::handle alloc) {
    const auto bytes = [&](size_t b) { return times(cuts[b + 1] - cuts[b], out_entry_bytes); };
    for (size_t b = 0; b + 1 < cuts.size(); ++b) out_bytes = after(out_bytes, bytes(b));
    const nb::object buffer = allocate(alloc, out_bytes);
    nb::list batches;
    Shape shape = batch_shape(1);
    outs.reserve(cuts.size());
    for (npy_intp b = 0, offset = 0; outs.size() + 1 < cuts.size(); ++b) {
      shape[0] = cuts[b + 1] - cuts[b];
      batches.append(batch(buffer, outs.emplace_back(PyArray_BYTES(raw(buffer)) + offset), shape));
      offset = after(offset, bytes(b));
    }
    return batches;
  }
};

// Every index is read once and checked then, against the shortest of the columns.
std::vector<Place> checked_places(const std::vector<Column>& columns,
                                  const std::optional<Indices>& which, const Indices& rows) {
  Shape sizes(columns[0].blocks.size(), NPY_MAX_INTP);
  for (const Column& column : columns) {
    require(column.blocks.size() == sizes.size(), "the columns must have equally many sources");
    for (size_t part = 0; part < sizes.size(); ++part)
      sizes[part] = std::min(sizes[part], column.blocks[part].shape[0]);
  }
  std::vector<Place> places(rows.size);
  for (npy_intp i = 0; i < rows.size; ++i) {
    const auto [part, row] = places[i] = {which ? (*which)[i] : 0, rows[i]};
    if (static_cast<uint64_t>(part) >= sizes.size()) throw nb::index_error("which names no source");
    if (row < 0 || row >= sizes[part]) refuse_rows(row, 1, sizes[part]);
  }
  return places;
}

// Whether most rows lie far from the last one of their array. A stream's rows don't, and asking
// for those ahead of their copy would only take time.
bool scattered(const std::vector<Place>& places, size_t parts) {
  std::vector<int64_t> last(parts, 0);
  const size_t sample = std::min<size_t>(places.size(), 512);
  size_t far = 0;
  for (size_t i = 0; i < sample; ++i)
    far += std::abs(std::exchange(last[places[i].part], places[i].row) - places[i].row) > 2048;
  return 2 * far > sample;
}

// Numbers that are stored side by side, a record for each row. A row then costs a few cache misses
// in all, and not one for each column.
class Records {
 public:
  explicit Records(std::vector<Column>& columns) {
    Shape offsets;
    for (Column& column : columns) {
      if (!column.holds_numbers() || column.contiguous) continue;
      if ((column.offset_in_record = offset_from(fields_.empty() ? column : *fields_[0], column))) {
        fields_.push_back(&column);
        offsets.push_back(*column.offset_in_record);
      }
    }
    std::sort(offsets.begin(), offsets.end());
    for (size_t i = 0; i < offsets.size(); ++i)
      if (i == 0 || i + 1 == offsets.size() || offsets[i + 1] - touched_.back() > kCacheLine)
        touched_.push_back(offsets[i]);
  }

  void copy(const std::vector<Place>& places, const Shape& cuts) const {
    if (fields_.empty()) return;
    const Column& leader = *fields_[0];
    const npy_intp fields = fields_.size(), total = places.size();
    npy_intp asked = 0;
    for (size_t b = 0; b + 1 < cuts.size(); ++b) {
      for (npy_intp first = cuts[b]; first < cuts[b + 1]; first += kTile) {
        const npy_intp count = std::min(kTile, cuts[b + 1] - first), share = count / fields + 1;
        const npy_intp horizon = std::min(total, first + count + kTile);
        const char* records[kTile];
        for (npy_intp i = 0; i < count; ++i) records[i] = leader.at(places[first + i]);
        for (const Column* field : fields_) {
          // The next tile is asked for bit by bit, as a burst of requests would only stall.
          asked = std::max(asked, first + count);
          for (const npy_intp stop = std::min(horizon, asked + share); asked < stop; ++asked)
            for (const npy_intp offset : touched_) prefetch_far(leader.at(places[asked]) + offset);
          with_size(field->item, [&, offset = *field->offset_in_record](auto size) {
            char* const out = field->outs[b] + (first - cuts[b]) * size;
            for (npy_intp i = 0; i < count; ++i)
              std::memcpy(out + i * size, records[i] + offset, size);
          });
        }
      }
    }
  }

 private:
  // How far the column lies from the leader, if that is within one row and alike in all arrays.
  static std::optional<npy_intp> offset_from(const Column& leader, const Column& column) {
    const auto distance = [&](size_t part) -> npy_intp {
      return reinterpret_cast<uintptr_t>(column.lines[part].data) -
             reinterpret_cast<uintptr_t>(leader.lines[part].data);
    };
    for (size_t part = 0; part < leader.lines.size(); ++part) {
      const npy_intp stride = leader.lines[part].stride;
      if (column.lines[part].stride != stride || distance(part) != distance(0) ||
          std::abs(distance(0)) >= stride)
        return std::nullopt;
    }
    return distance(0);
  }

  std::vector<const Column*> fields_;
  Shape touched_;  // asking for these offsets of a record brings all the lines of its fields
};

// For rows that move slowly through each array, as a stream's do. Their order within a window hides
// that from the processor, so now and then it is asked for what lies a little further on.
template <size_t kSize>
void copy_nearby(char* out, const Line* lines, const Place* places, npy_intp count) {
  constexpr npy_intp kRun = 8, kAheadRows = 256;
  const auto at = [=](npy_intp i) { return lines[places[i].part].data + places[i].row * kSize; };
  npy_intp i = 0;
  for (; i + kRun <= count; i += kRun) {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(at(i)) + kAheadRows * kSize;
    prefetch_far(reinterpret_cast<const char*>(ahead));
    for (npy_intp j = i; j < i + kRun; ++j) std::memcpy(out + j * kSize, at(j), kSize);
  }
  for (; i < count; ++i) std::memcpy(out + i * kSize, at(i), kSize);
}

// One column for all the batches, so that what it has in the cache serves as many rows as it can.
void copy_column(const Column& column, const std::vector<Place>& wanted, const Shape& cuts,
                 bool are_scattered) {
  const Place* const places = wanted.data();
  const Line* const lines = column.lines.data();
  const auto at = [=](npy_intp i) {
    return lines[places[i].part].data + places[i].row * lines[places[i].part].stride;
  };
  const npy_intp bytes = column.entry_bytes, total = wanted.size();
  const npy_intp ahead = std::clamp<npy_intp>(4096 / (bytes + 1), 1, 16);
  const npy_intp ask_until = are_scattered ? total - kTile : 0;
  const RowMover mover(column.out_bytes);
  for (size_t b = 0; b + 1 < cuts.size(); ++b) {
    char* out = column.outs[b];
    const npy_intp first = cuts[b], last = cuts[b + 1];
    if (!column.widener && column.holds_numbers() && column.contiguous && !are_scattered) {
      const Place* const own = places + first;
      with_size(bytes, [=](auto size) { copy_nearby<size>(out, lines, own, last - first); });
    } else if (!column.widener && column.holds_numbers()) {
      with_size(bytes, [=](auto size) {
        for (npy_intp i = first; i < last; ++i) {
          if (i < ask_until) prefetch_far(at(i + kTile));
          std::memcpy(out + (i - first) * size, at(i), size);
        }
      });
    } else if (!column.widener && column.contiguous && RowMover::suits(bytes)) {
      mover.move_equal(out, bytes, first, last, total, at);
    } else {
      for (npy_intp i = first; i < last; ++i) {
        if (i + ahead < total && column.blocks[places[i + ahead].part].dense_from <= 1)
          prefetch(at(i + ahead), bytes);
        out = column.widener      ? column.widener(out, at(i), bytes / column.item)
              : column.contiguous ? static_cast<char*>(std::memcpy(out, at(i), bytes)) + bytes
                                  : copy_entries(out, at(i), column.blocks[places[i].part], 0, 1);
      }
    }
  }
}

nb::list gather_rows(nb::list arrays, nb::handle which_array, nb::handle rows_array,
                     const Shape& cuts, nb::handle alloc, const std::vector<bool>& widen) {
  require(arrays.size() > 0 && widen.size() == arrays.size(),
          "there must be at least one column, and one flag for each");
  // `alloc` may change the list, so the arrays are held through a tuple.
  const nb::tuple held(arrays);
  std::vector<Column> columns;
  columns.reserve(held.size());
  for (nb::handle each : held) columns.emplace_back(each, widen[columns.size()]);
  const Indices rows(rows_array, "rows");
  std::optional<Indices> which;
  if (!which_array.is_none()) which.emplace(which_array, "which");
  require(!which || which->size == rows.size, "which and rows must be equally long");
  require_cuts(cuts, rows.size);

  nb::list result;
  npy_intp bytes = 0;
  for (Column& column : columns) {
    result.append(column.make_batches(cuts, alloc));
    bytes += column.out_bytes + 8 * rows.size;
  }
  {
    WithoutGil unlocked(bytes);
    const std::vector<Place> places = checked_places(columns, which, rows);
    const bool are_scattered = scattered(places, columns[0].blocks.size());
    Records(columns).copy(places, cuts);
    for (const Column& column : columns)
      if (!column.offset_in_record) copy_column(column, places, cuts, are_scattered);
  }
  return result;
}

// The reverse of `Records::copy`: it fills the fields of records, a tile of rows at a time.
void copy_columns(nb::tuple sources, nb::tuple targets) {
  require(sources.size() == targets.size(), "there must be one target for each source");
  std::vector<std::pair<Block, Block>> pairs;
  for (size_t c = 0; c < sources.size(); ++c) {
    PyArrayObject *in = plain_array(sources[c], "a source"),
                  *out = plain_array(targets[c], "a target");
    require(PyArray_NDIM(in) == 1 && PyArray_SAMESHAPE(in, out) && PyArray_ISWRITEABLE(out) &&
                same_dtype(PyArray_DESCR(in), PyArray_DESCR(out)) &&
                is_number_size(PyArray_ITEMSIZE(in)) &&
                (pairs.empty() || PyArray_DIM(in, 0) == pairs[0].first.shape[0]),
            "columns must be flat and equally long, with items of 1, 2, 4 or 8 bytes, and each "
            "target writable and of its source's dtype");
    pairs.emplace_back(Block(in), Block(out));
  }
  const npy_intp rows = pairs.empty() ? 0 : pairs[0].first.shape[0];
  WithoutGil unlocked(8 * rows * pairs.size());
  for (npy_intp first = 0; first < rows; first += kTile) {
    const npy_intp count = std::min(kTile, rows - first);
    for (const auto& [source, target] : pairs) {
      const npy_intp from = source.strides[0], to = target.strides[0];
      const char* const in = source.data + first * from;
      char* const out = const_cast<char*>(target.data) + first * to;
      if (first + 3 * kTile <= rows && from == source.item)
        prefetch(in + 2 * kTile * from, kTile * from);
      with_size(source.item, [=](auto size) {
        for (npy_intp i = 0; i < count; ++i) std::memcpy(out + i * to, in + i * from, size);
      });
    }
  }
}

}  // namespace

void bind_columns(nb::module_& module) {
  module.def("gather_rows", gather_rows, "columns"_a, "which"_a.none(), "rows"_a, "cuts"_a,
             "alloc"_a, "widen"_a);
  module.def("copy_columns", copy_columns);
}

}  // namespace feedline
