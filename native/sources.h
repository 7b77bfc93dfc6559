// What the gathering kernels share: the arrays that rows are read from, and the batches they fill.
#pragma once

#include "copy.h"
#include "widen.h"

namespace feedline {

// Arrays that agree in dtype and in every axis but the first. They make up one column.
struct Sources {
  std::vector<Block> blocks;
  nb::object dtype;  // of the output
  Widener widener = nullptr;
  npy_intp item, entry_bytes;          // as stored
  npy_intp out_item, out_entry_bytes;  // as written
  bool contiguous = true;

  Sources(nb::handle arrays, bool widen) {
    require(PyTuple_Check(arrays.ptr()) && PyTuple_GET_SIZE(arrays.ptr()) > 0,
            "there must be a tuple of at least one source");
    blocks.reserve(PyTuple_GET_SIZE(arrays.ptr()));
    PyArray_Descr* stored = nullptr;
    for (nb::handle value : nb::borrow<nb::tuple>(arrays)) {
      PyArrayObject* array = plain_array(value, "a source");
      require(PyArray_NDIM(array) > 0, "a source must have at least one axis");
      const Axes &shape = blocks.emplace_back(array).shape, &first = blocks[0].shape;
      if (!stored) stored = PyArray_DESCR(array);
      require(same_dtype(stored, PyArray_DESCR(array)) &&
                  std::equal(shape.begin() + 1, shape.end(), first.begin() + 1, first.end()),
              "the sources must agree in dtype and row shape");
      contiguous = contiguous && (blocks.back().dense_from == 0 || PyArray_SIZE(array) == 0);
    }
    if (widen) widener = widener_of(stored);
    require(!widen || (widener && contiguous), "only contiguous narrow integers are widened");
    dtype = widen ? owned(reinterpret_cast<PyObject*>(PyArray_DescrFromType(NPY_INT64)))
                  : nb::borrow(reinterpret_cast<PyObject*>(stored));
    item = blocks[0].item, entry_bytes = blocks[0].bytes_from(1);
    out_item = widen ? sizeof(int64_t) : item,
    out_entry_bytes = times(entry_bytes, out_item / item);
  }

  // The shape of a batch, whose first `axes` lengths are left for the caller to set.
  Shape batch_shape(size_t axes) const {
    Shape shape(axes);
    shape.insert(shape.end(), blocks[0].shape.begin() + 1, blocks[0].shape.end());
    return shape;
  }

  nb::object batch(nb::handle buffer, char* data, const Shape& shape) const {
    return view(buffer, data, reinterpret_cast<PyArray_Descr*>(dtype.ptr()), shape);
  }
};

inline void require_cuts(const Shape& cuts, npy_intp rows) {
  require(!cuts.empty() && cuts.front() == 0 && std::is_sorted(cuts.begin(), cuts.end()) &&
              cuts.back() == rows,
          "cuts must rise from 0 to the number of rows");
}

// A column's batches lie in one buffer, each on its own cache line. This is where the next begins.
inline npy_intp after(npy_intp offset, npy_intp bytes) {
  return plus(plus(offset, bytes), kCacheLine - 1) / kCacheLine * kCacheLine;
}

[[noreturn]] inline void refuse_rows(int64_t start, int64_t count, int64_t rows) {
  throw nb::index_error(("cannot read " + std::to_string(count) + " rows at " +
                         std::to_string(start) + " from an array of " + std::to_string(rows))
                            .c_str());
}

}  // namespace feedline
