// Checked access to NumPy arrays. NumPy's own C API is used because it reads an array in
// nanoseconds and knows every dtype; nanobind's ndarray does neither.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL feedline_numpy_api
#ifndef FEEDLINE_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

// The stable ABI hides the layout of objects, and has functions in place of these macros.
#ifdef Py_LIMITED_API
#define PyFloat_AS_DOUBLE PyFloat_AsDouble
#define PyList_GET_ITEM PyList_GetItem
#define PyList_GET_SIZE PyList_Size
#define PyList_SET_ITEM PyList_SetItem
#define PyTuple_GET_ITEM PyTuple_GetItem
#define PyTuple_GET_SIZE PyTuple_Size
#define PyTuple_SET_ITEM PyTuple_SetItem
#endif

namespace nb = nanobind;

namespace feedline {

using Shape = std::vector<npy_intp>;

inline PyArrayObject* raw(nb::handle array) {
  return reinterpret_cast<PyArrayObject*>(array.ptr());
}

inline nb::object owned(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

inline void require(bool holds, const char* message) {
  if (!holds) throw nb::value_error(message);
}

// Whether copying an element's bytes copies its value.
inline bool is_plain(PyArray_Descr* dtype) {
  return PyDataType_ISLEGACY(dtype) && !PyDataType_REFCHK(dtype) && PyDataType_ELSIZE(dtype) > 0;
}

inline bool same_dtype(PyArray_Descr* a, PyArray_Descr* b) {
  return a == b || PyArray_EquivTypes(a, b);
}

inline PyArrayObject* plain_array(nb::handle value, const char* name) {
  if (!PyArray_Check(value.ptr()) || !is_plain(PyArray_DESCR(raw(value))))
    throw nb::type_error((std::string(name) + " must be a NumPy array without objects").c_str());
  return raw(value);
}

// A borrowed one-dimensional int64 array.
struct Indices {
  const char* data;
  npy_intp stride;
  npy_intp size;

  Indices(nb::handle value, const char* name) {
    PyArrayObject* array = plain_array(value, name);
    if (PyArray_NDIM(array) != 1 || !PyArray_ISSIGNED(array) || PyArray_ITEMSIZE(array) != 8 ||
        !PyArray_ISBEHAVED_RO(array))
      throw nb::type_error((std::string(name) + " must be a 1-D int64 array").c_str());
    data = PyArray_BYTES(array);
    stride = PyArray_STRIDE(array, 0);
    size = PyArray_DIM(array, 0);
  }

  int64_t operator[](npy_intp i) const {
    return *reinterpret_cast<const int64_t*>(data + i * stride);
  }

  // For use without the GIL, when another thread could change the array after its check.
  Shape copy() const {
    Shape values(size);
    for (npy_intp i = 0; i < size; ++i) values[i] = (*this)[i];
    return values;
  }
};

// A new one-dimensional int64 array.
struct Integers {
  nb::object array;
  int64_t* data;

  explicit Integers(npy_intp size)
      : array(owned(PyArray_SimpleNew(1, &size, NPY_INT64))),
        data(static_cast<int64_t*>(PyArray_DATA(raw(array)))) {}
};

// Sizes come from the caller, so sums and products of them are checked.
inline npy_intp plus(npy_intp a, npy_intp b) {
  require(a <= NPY_MAX_INTP - b, "the batch is too large to address");
  return a + b;
}

inline npy_intp times(npy_intp a, npy_intp b) {
  require(b == 0 || a <= NPY_MAX_INTP / b, "the batch is too large to address");
  return a * b;
}

// Calls alloc(size), which gives the bytes that batches are written into.
inline nb::object allocate(nb::handle alloc, npy_intp size) {
  nb::object buffer = alloc(size);
  PyArrayObject* array = plain_array(buffer, "the allocated buffer");
  require(PyArray_ISCARRAY(array) && PyArray_NBYTES(array) >= size,
          "the allocated buffer must be writable, contiguous and as large as asked");
  return buffer;
}

// A contiguous array over `data`, which keeps `owner` alive.
inline nb::object view(nb::handle owner, char* data, PyArray_Descr* dtype, const Shape& shape) {
  Py_INCREF(reinterpret_cast<PyObject*>(dtype));
  nb::object array =
      owned(PyArray_NewFromDescr(&PyArray_Type, dtype, static_cast<int>(shape.size()),
                                 shape.data(), nullptr, data, NPY_ARRAY_CARRAY, nullptr));
  if (PyArray_SetBaseObject(raw(array), owner.inc_ref().ptr()) < 0) throw nb::python_error();
  return array;
}

// Releases the GIL for work that outlasts the wait to get it back.
class WithoutGil {
 public:
  explicit WithoutGil(npy_intp bytes_touched)
      : state_(bytes_touched >= 64 * 1024 ? PyEval_SaveThread() : nullptr) {}
  WithoutGil(const WithoutGil&) = delete;

  ~WithoutGil() {
    if (state_) PyEval_RestoreThread(state_);
  }

 private:
  PyThreadState* state_;
};

}  // namespace feedline
