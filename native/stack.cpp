// Collates one field of Python samples: numbers, equal arrays, or arrays that need padding.
#include <nanobind/stl/vector.h>

#include <memory>
#include <utility>

#include "copy.h"

namespace feedline {
namespace {

// A tuple of the values: other threads may change a list while the GIL is released.
nb::tuple frozen(nb::handle values) {
  return nb::steal<nb::tuple>(owned(PySequence_Tuple(values.ptr())).release());
}

// Fills a new array while read(value, slot) succeeds; None once it fails.
template <typename Read>
nb::object fill_vector(const nb::tuple& values, PyArray_Descr* dtype, Read read) {
  const npy_intp count = values.size();
  nb::object result = owned(PyArray_Empty(1, &count, dtype, 0));
  PyTypeObject* const type = Py_TYPE(values[0].ptr());
  char* slot = PyArray_BYTES(raw(result));
  for (nb::handle value : values) {
    if (Py_TYPE(value.ptr()) != type || !read(value.ptr(), slot)) return nb::none();
    slot += PyArray_ITEMSIZE(raw(result));
  }
  return result;
}

nb::object stack_numbers(const nb::tuple& values) {
  PyObject* const first = values[0].ptr();
  if (PyLong_CheckExact(first))
    return fill_vector(values, PyArray_DescrFromType(NPY_INT64), [](PyObject* value, char* slot) {
      int overflow;
      *reinterpret_cast<int64_t*>(slot) = PyLong_AsLongLongAndOverflow(value, &overflow);
      return overflow == 0;
    });
  if (PyFloat_CheckExact(first))
    return fill_vector(values, PyArray_DescrFromType(NPY_FLOAT64), [](PyObject* value, char* slot) {
      *reinterpret_cast<double*>(slot) = PyFloat_AS_DOUBLE(value);
      return true;
    });
  if (PyBool_Check(first))
    return fill_vector(values, PyArray_DescrFromType(NPY_BOOL), [](PyObject* value, char* slot) {
      *slot = value == Py_True;
      return true;
    });
  // A timedelta counts as a number, but its type doesn't fix its unit.
  if (PyArray_CheckAnyScalarExact(first) && !PyArray_IsScalar(first, Timedelta) &&
      (PyArray_IsScalar(first, Number) || PyArray_IsScalar(first, Bool)))
    return fill_vector(values, PyArray_DescrFromScalar(first), [](PyObject* value, char* slot) {
      PyArray_ScalarAsCtype(value, slot);
      return true;
    });
  return nb::none();
}

nb::object stack_arrays(const nb::tuple& values, nb::handle alloc) {
  PyArrayObject* const first = raw(values[0]);
  PyArray_Descr* const dtype = PyArray_DESCR(first);
  if (!is_plain(dtype) || !PyArray_ISNOTSWAPPED(first)) return nb::none();
  const nb::object keep_dtype = nb::borrow(reinterpret_cast<PyObject*>(dtype));

  std::vector<const char*> starts;
  starts.reserve(values.size());
  std::vector<std::unique_ptr<Block>> strided(values.size());
  bool are_contiguous = true;
  for (nb::handle value : values) {
    if (!PyArray_CheckExact(value.ptr())) return nb::none();
    PyArrayObject* const array = raw(value);
    if (!same_dtype(dtype, PyArray_DESCR(array)) || !PyArray_SAMESHAPE(first, array))
      return nb::none();
    if (!PyArray_IS_C_CONTIGUOUS(array)) strided[starts.size()] = std::make_unique<Block>(array);
    are_contiguous = are_contiguous && !strided[starts.size()];
    starts.push_back(PyArray_BYTES(array));
  }

  Shape shape{static_cast<npy_intp>(starts.size())};
  shape.insert(shape.end(), PyArray_DIMS(first), PyArray_DIMS(first) + PyArray_NDIM(first));
  const npy_intp row_bytes = PyArray_NBYTES(first), bytes = times(row_bytes, shape[0]);
  const nb::object buffer = allocate(alloc, bytes);
  char* out = PyArray_BYTES(raw(buffer));
  nb::object result = view(buffer, out, dtype, shape);
  {
    WithoutGil unlocked(bytes);
    const size_t count = starts.size();
    if (are_contiguous && RowMover::suits(row_bytes)) {
      RowMover(bytes).move_equal(out, row_bytes, 0, count, count,
                                 [&](size_t i) { return starts[i]; });
    } else {
      for (size_t i = 0; i < count; ++i, out += row_bytes)
        if (strided[i])
          copy_entries(out, starts[i], *strided[i], 0, shape[1]);
        else
          std::memcpy(out, starts[i], row_bytes);
    }
  }
  return result;
}

nb::object stack(nb::handle sequence, nb::handle alloc) {
  const nb::tuple values = frozen(sequence);
  if (values.size() == 0) return nb::none();
  return PyArray_CheckExact(values[0].ptr()) ? stack_arrays(values, alloc) : stack_numbers(values);
}

struct Padder {
  Shape target;
  Shape entry_bytes;  // of one entry of each axis of the target
  std::vector<bool> pad_left;
  Filler filler;

  char* place(char* out, const char* in, const Block& block, size_t axis) const {
    const npy_intp count = block.shape[axis];
    const npy_intp margin = (target[axis] - count) * entry_bytes[axis];
    if (pad_left[axis]) out = filler.fill(out, margin);
    if (std::equal(target.begin() + axis + 1, target.end(), block.shape.begin() + axis + 1)) {
      out = copy_entries(out, in, block, axis, count);
    } else {
      for (npy_intp i = 0; i < count; ++i)
        out = place(out, in + i * block.strides[axis], block, axis + 1);
    }
    return pad_left[axis] ? out : filler.fill(out, margin);
  }
};

nb::object stack_padded(nb::handle sequence, const Shape& target, nb::bytes pad,
                        const std::vector<bool>& pad_left, nb::handle alloc) {
  const nb::tuple values = frozen(sequence);
  require(values.size() > 0 && !target.empty(), "there must be an array and an axis to pad");
  require(pad_left.size() == target.size(), "there must be one side per axis");
  PyArray_Descr* const dtype = PyArray_DESCR(plain_array(values[0], "a value"));
  const nb::object keep_dtype = nb::borrow(reinterpret_cast<PyObject*>(dtype));
  Padder padder{target, Shape(target.size()), pad_left, Filler(pad)};

  std::vector<Block> blocks;
  blocks.reserve(values.size());
  for (nb::handle value : values) {
    const Block& block = blocks.emplace_back(plain_array(value, "a value"));
    require(same_dtype(dtype, PyArray_DESCR(raw(value))), "the values must share a dtype");
    require(std::equal(block.shape.begin(), block.shape.end(), target.begin(), target.end(),
                       std::less_equal<>()),
            "a value does not fit the padded shape");
    require(padder.filler.fits(block.item) ||
                std::equal(target.begin(), target.end(), block.shape.begin()),
            "pad must hold one element's bytes");
  }

  npy_intp bytes = blocks[0].item;
  for (size_t axis = target.size(); axis-- > 0; bytes = times(bytes, target[axis]))
    padder.entry_bytes[axis] = bytes;
  Shape shape{static_cast<npy_intp>(blocks.size())};
  shape.insert(shape.end(), target.begin(), target.end());
  bytes = times(bytes, shape[0]);
  const nb::object buffer = allocate(alloc, bytes);
  char* out = PyArray_BYTES(raw(buffer));
  nb::object result = view(buffer, out, dtype, shape);
  if (bytes > 0) {
    WithoutGil unlocked(bytes);
    for (const Block& block : blocks) out = padder.place(out, block.data, block, 0);
  }
  return result;
}

// Pads arrays of one dtype and rank to their largest shape; None if they are anything else.
nb::object pad_to_largest(const nb::tuple& values, nb::handle alloc, nb::handle padding) {
  if (!PyArray_CheckExact(values[0].ptr())) return nb::none();
  PyArrayObject* const first = raw(values[0]);
  if (!is_plain(PyArray_DESCR(first)) || !PyArray_ISNOTSWAPPED(first)) return nb::none();
  Shape target(PyArray_NDIM(first), 0);
  for (nb::handle value : values) {
    if (!PyArray_CheckExact(value.ptr()) || PyArray_NDIM(raw(value)) != PyArray_NDIM(first) ||
        !same_dtype(PyArray_DESCR(first), PyArray_DESCR(raw(value))))
      return nb::none();
    for (size_t axis = 0; axis < target.size(); ++axis)
      target[axis] = std::max(target[axis], PyArray_DIM(raw(value), axis));
  }
  const auto pad =
      nb::cast<nb::bytes>(padding(nb::handle(reinterpret_cast<PyObject*>(PyArray_DESCR(first)))));
  if (pad.size() == 0) return nb::none();
  return stack_padded(values, target, pad, std::vector<bool>(target.size(), false), alloc);
}

// Whether a sample is tuples and dicts of things that stack_nested may take.
bool is_simple(PyObject* sample, int depth) {
  if (depth > 32) return false;
  if (PyTuple_CheckExact(sample)) {
    for (nb::handle field : nb::borrow<nb::tuple>(sample))
      if (!is_simple(field.ptr(), depth + 1)) return false;
    return true;
  }
  if (PyDict_CheckExact(sample)) {
    for (auto [key, field] : nb::borrow<nb::dict>(sample))
      if (!PyUnicode_CheckExact(key.ptr()) || !is_simple(field.ptr(), depth + 1)) return false;
    return true;
  }
  return PyArray_CheckExact(sample) || PyArray_IsAnyScalar(sample);
}

// Of two dicts of one size, the first of which has text for keys.
bool same_keys_in_order(PyObject* first, PyObject* other) {
  PyObject *key, *other_key;
  for (Py_ssize_t at = 0, other_at = 0; PyDict_Next(first, &at, &key, nullptr);) {
    if (!PyDict_Next(other, &other_at, &other_key, nullptr)) return false;
    if (key != other_key && !(PyUnicode_CheckExact(other_key) && PyUnicode_Compare(key, other_key) == 0))
      return false;
  }
  return true;
}

struct Output {
  nb::handle alloc, padding;
};

// The field that get(sample) finds in each sample, stacked.
template <typename Get>
nb::object stack_field(const nb::tuple& samples, const Output& output, Get get);

nb::object stack_level(const nb::tuple& samples, const Output& output) {
  PyObject* const first = samples[0].ptr();
  const bool is_tuple = PyTuple_CheckExact(first), is_text = PyUnicode_CheckExact(first);
  if (!is_tuple && !is_text && !PyDict_CheckExact(first)) {
    nb::object stacked = stack(samples, output.alloc);
    return stacked.is_none() ? pad_to_largest(samples, output.alloc, output.padding) : stacked;
  }
  for (nb::handle sample : samples)
    if (Py_TYPE(sample.ptr()) != Py_TYPE(first) || (!is_text && nb::len(sample) != nb::len(first)))
      return nb::none();
  if (is_text) return owned(PySequence_List(samples.ptr()));

  if (is_tuple) {
    nb::list fields;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(first); ++i) {
      nb::object field = stack_field(
          samples, output, [i](PyObject* sample) { return PyTuple_GET_ITEM(sample, i); });
      if (field.is_none()) return field;
      fields.append(field);
    }
    return frozen(fields);
  }
  for (nb::handle sample : samples)
    if (!same_keys_in_order(first, sample.ptr())) return nb::none();
  nb::dict fields;
  for (nb::handle key : nb::borrow<nb::dict>(first).keys()) {
    nb::object field = stack_field(
        samples, output, [key](PyObject* sample) { return PyDict_GetItem(sample, key.ptr()); });
    if (field.is_none()) return field;
    fields[key] = field;
  }
  return fields;
}

template <typename Get>
nb::object stack_field(const nb::tuple& samples, const Output& output, Get get) {
  const nb::object values = owned(PyTuple_New(samples.size()));
  Py_ssize_t row = 0;
  for (nb::handle sample : samples) {
    PyObject* const value = get(sample.ptr());
    if (!value) return nb::none();
    PyTuple_SET_ITEM(values.ptr(), row++, Py_NewRef(value));
  }
  return stack_level(nb::borrow<nb::tuple>(values), output);
}

nb::object stack_nested(nb::handle sequence, nb::handle alloc, nb::handle padding) {
  const nb::tuple samples = frozen(sequence);
  if (samples.size() == 0 || !is_simple(samples[0].ptr(), 0)) return nb::none();
  return stack_level(samples, {alloc, padding});
}

void prefetch_array(PyObject* value) {
  if (PyArray_CheckExact(value) && PyArray_IS_C_CONTIGUOUS(raw(value)))
    prefetch(PyArray_BYTES(raw(value)), std::min(PyArray_NBYTES(raw(value)), 4 * kCacheLine));
}

// Samples are often views of rows far apart, whose starts can travel to the cache while more are made.
void extend_prefetching(nb::list samples, nb::handle more) {
  for (nb::handle sample : more) {
    if (PyTuple_CheckExact(sample.ptr()))
      for (nb::handle field : nb::borrow<nb::tuple>(sample)) prefetch_array(field.ptr());
    else if (PyDict_CheckExact(sample.ptr()))
      for (auto [key, field] : nb::borrow<nb::dict>(sample)) prefetch_array(field.ptr());
    else
      prefetch_array(sample.ptr());
    samples.append(sample);
  }
}

// Whether writing to some array that the iterable still holds could change this one's values.
bool may_be_refilled(PyObject* array, bool is_shared) {
  PyObject* owner = array;
  while (PyArray_Check(owner) && PyArray_BASE(raw(owner))) {
    owner = PyArray_BASE(raw(owner));
    is_shared = is_shared || Py_REFCNT(owner) > 1;
  }
  if (PyArray_Check(owner)) return is_shared;
  // A read-only view says nothing of the buffer under it.
  if (PyMemoryView_Check(owner)) {
    const nb::object under = nb::getattr(owner, "obj");
    if (PyByteArray_Check(under.ptr()) || PyArray_Check(under.ptr())) return true;
  }
  return !PyBytes_Check(owner) && PyArray_ISWRITEABLE(raw(array));
}

// NumPy's general copy takes three times as long for a small array.
nb::object copy_of(PyArrayObject* array) {
  if (!PyArray_IS_C_CONTIGUOUS(array) || !is_plain(PyArray_DESCR(array)))
    return owned(PyArray_NewCopy(array, NPY_KEEPORDER));
  nb::object copy = owned(PyArray_NewLikeArray(array, NPY_CORDER, nullptr, 0));
  const WithoutGil unlocked(PyArray_NBYTES(array));
  std::memcpy(PyArray_DATA(raw(copy)), PyArray_DATA(array), PyArray_NBYTES(array));
  return copy;
}

// The value, with a copy in place of each part that something else refers to and could change.
// `is_shared` says that of the value itself. `copy` is called for types that are unknown here.
template <bool kCopiesEveryArray>
nb::object unshared(nb::handle value, bool is_shared, nb::handle copy, int depth) {
  PyObject* const object = value.ptr();
  if (PyLong_CheckExact(object) || PyFloat_CheckExact(object) || PyUnicode_CheckExact(object) ||
      PyBytes_CheckExact(object) || PyBool_Check(object) || object == Py_None)
    return nb::borrow(value);
  if (PyArray_CheckExact(object) && PyArray_TYPE(raw(value)) != NPY_OBJECT)
    return kCopiesEveryArray || may_be_refilled(object, is_shared) ? copy_of(raw(value))
                                                                   : nb::borrow(value);
  const auto part = [&](PyObject* item) {
    const bool is_also_held = is_shared || Py_REFCNT(item) > 1;
    return unshared<kCopiesEveryArray>(nb::borrow(item), is_also_held, copy, depth + 1);
  };
  if (depth > 32) return copy(value);
  if (PyTuple_CheckExact(object)) {
    nb::object result = owned(PyTuple_New(PyTuple_GET_SIZE(object)));
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(object); ++i)
      PyTuple_SET_ITEM(result.ptr(), i, part(PyTuple_GET_ITEM(object, i)).release().ptr());
    return result;
  }
  if (PyList_CheckExact(object)) {
    nb::object result = is_shared ? owned(PySequence_List(object)) : nb::borrow(value);
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(result.ptr()); ++i)
      if (PyObject* const item = PyList_GET_ITEM(result.ptr(), i); !PyLong_CheckExact(item))
        PyList_SetItem(result.ptr(), i, part(item).release().ptr());
    return result;
  }
  if (PyDict_CheckExact(object)) {
    nb::object result = is_shared ? owned(PyDict_Copy(object)) : nb::borrow(value);
    PyObject *key, *item;
    for (Py_ssize_t at = 0; PyDict_Next(result.ptr(), &at, &key, &item);)
      if (const nb::object own = part(item); own.ptr() != item) result[nb::handle(key)] = own;
    return result;
  }
  if (PyByteArray_CheckExact(object)) return owned(PyByteArray_FromObject(object));
  return PyArray_IsScalar(object, Number) ? nb::borrow(value) : copy(value);
}

nb::object copy_nested(nb::handle copy, nb::handle value) {
  return unshared<true>(value, true, copy, 0);
}

nb::object pick_items(const std::vector<nb::list>& lists, nb::handle which_array,
                      nb::handle rows_array) {
  const Indices which(which_array, "which"), rows(rows_array, "rows");
  require(which.size == rows.size, "which and rows must be equally long");
  nb::object result = owned(PyList_New(rows.size));
  for (npy_intp i = 0; i < rows.size; ++i) {
    PyObject* const item = PyList_GetItem(lists.at(which[i]).ptr(), rows[i]);
    if (!item) throw nb::python_error();
    PyList_SET_ITEM(result.ptr(), i, Py_NewRef(item));
  }
  return result;
}

void extend_unshared(nb::list records, nb::handle iterator, npy_intp count, nb::handle copy) {
  if (!PyIter_Check(iterator.ptr())) throw nb::type_error("an iterator is needed");
  for (; count > 0; --count) {
    const nb::object record = nb::steal(PyIter_Next(iterator.ptr()));
    if (!record.is_valid()) break;
    records.append(unshared<false>(record, Py_REFCNT(record.ptr()) > 1, copy, 0));
  }
  if (PyErr_Occurred()) throw nb::python_error();
}

}  // namespace

void bind_stack(nb::module_& module) {
  module.def("extend_prefetching", extend_prefetching);
  module.def("copy_nested", copy_nested, nb::arg(), nb::arg().none());
  module.def("pick_items", pick_items);
  module.def("extend_unshared", extend_unshared);
  module.def("stack", stack);
  module.def("stack_nested", stack_nested);
  module.def("stack_padded", stack_padded);
}

}  // namespace feedline
