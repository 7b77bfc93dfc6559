// Copies integers that are stored narrow into int64.
#pragma once

#include <cstring>

#include "arrays.h"

namespace feedline {

// Writes `count` values, and returns the end of the output.
using Widener = char* (*)(char* out, const char* in, npy_intp count);

template <typename Narrow>
char* widen(char* __restrict out, const char* __restrict in, npy_intp count) {
  for (npy_intp i = 0; i < count; ++i) {
    Narrow value;
    std::memcpy(&value, in + i * sizeof value, sizeof value);
    const int64_t wide = value;
    std::memcpy(out + i * sizeof wide, &wide, sizeof wide);
  }
  return out + count * sizeof(int64_t);
}

// Null unless the dtype is a native integer of at most 32 bits.
inline Widener widener_of(PyArray_Descr* dtype) {
  if (!PyDataType_ISINTEGER(dtype) || !PyDataType_ISNOTSWAPPED(dtype)) return nullptr;
  const bool is_signed = PyDataType_ISSIGNED(dtype);
  switch (PyDataType_ELSIZE(dtype)) {
    case 1: return is_signed ? widen<int8_t> : widen<uint8_t>;
    case 2: return is_signed ? widen<int16_t> : widen<uint16_t>;
    case 4: return is_signed ? widen<int32_t> : widen<uint32_t>;
  }
  return nullptr;
}

}  // namespace feedline
