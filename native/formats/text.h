// What the parsers share: their input and output arrays, UTF-8, and decimal numbers.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string_view>

#include "../arrays.h"

#ifdef _MSC_VER
#include <intrin.h>
#endif

namespace feedline {

// The bytes of a uint8 array, which the caller keeps alive.
inline std::string_view bytes_of(nb::handle value) {
  PyArrayObject* array = plain_array(value, "data");
  require(PyArray_TYPE(array) == NPY_UINT8 && PyArray_ISCARRAY_RO(array),
          "data must be a contiguous uint8 array");
  return {PyArray_BYTES(array), static_cast<size_t>(PyArray_NBYTES(array))};
}

inline std::vector<std::string_view> ranges_of(nb::handle data, nb::handle starts_array,
                                               nb::handle lengths_array) {
  const std::string_view bytes = bytes_of(data);
  const Indices starts(starts_array, "starts"), lengths(lengths_array, "lengths");
  require(starts.size == lengths.size, "starts and lengths must be equally long");
  std::vector<std::string_view> ranges(starts.size);
  for (npy_intp i = 0; i < starts.size; ++i) {
    const size_t start = starts[i], length = lengths[i];
    require(start <= bytes.size() && length <= bytes.size() - start, "a range is out of bounds");
    ranges[i] = {bytes.data() + start, length};
  }
  return ranges;
}

// Hands the values over to a NumPy array, without a copy.
template <typename T>
nb::object to_array(std::vector<T>&& values, int type = NPY_INT64) {
  auto held = std::make_unique<std::vector<T>>(std::move(values));
  held->reserve(1);  // NumPy allocates memory of its own for a null pointer.
  std::vector<T>* const vector = held.get();
  const nb::capsule owner(vector, [](void* p) noexcept { delete static_cast<std::vector<T>*>(p); });
  held.release();
  const nb::object dtype = owned(reinterpret_cast<PyObject*>(PyArray_DescrFromType(type)));
  return view(owner, reinterpret_cast<char*>(vector->data()),
              reinterpret_cast<PyArray_Descr*>(dtype.ptr()),
              {static_cast<npy_intp>(vector->size())});
}

inline nb::object to_str(std::string_view text, const char* errors) {
  return owned(PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), errors));
}

inline bool is_digit(char c) { return c >= '0' && c <= '9'; }

// Eight bytes are tested at once, as one word.
constexpr uint64_t kEachByte = 0x0101010101010101, kHighBits = 0x80 * kEachByte;

inline uint64_t word_at(const char* p) {
  uint64_t word;
  std::memcpy(&word, p, sizeof word);
#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
  word = __builtin_bswap64(word);
#endif
  return word;
}

// The place of the lowest bit that is set. There must be one.
inline size_t lowest_bit(uint64_t bits) {
#ifdef _MSC_VER
  unsigned long place;
  return _BitScanForward64(&place, bits), place;
#else
  return static_cast<unsigned>(__builtin_ctzll(bits));
#endif
}

// Marks the first byte that is less than `limit`, which is at most 128, and perhaps later ones.
inline uint64_t any_below(uint64_t word, uint8_t limit) {
  return (word - limit * kEachByte) & ~word & kHighBits;
}

inline uint64_t any_equal(uint64_t word, char c) {
  return any_below(word ^ (static_cast<uint8_t>(c) * kEachByte), 1);
}

// The length of the character beyond ASCII at `p`, or 0 if it is not UTF-8.
inline int wide_character(const char* p, const char* end) {
  const uint8_t lead = *p;
  const int length = lead < 0xC2 ? 0 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : lead < 0xF5 ? 4 : 0;
  if (!length || end - p < length) return 0;
  // The second byte's range rules out overlong forms, surrogates, and code points past U+10FFFF.
  const uint8_t second = p[1];
  if (second < (lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80)) return 0;
  if (second > (lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF)) return 0;
  for (int i = 2; i < length; ++i)
    if ((p[i] & 0xC0) != 0x80) return 0;
  return length;
}

// Converts ASCII digits, and says whether the number fits.
inline bool to_integer(std::string_view digits, bool is_negative, int64_t& out) {
  while (digits.size() > 19 && digits[0] == '0') digits.remove_prefix(1);
  uint64_t value = 0;
  for (const char digit : digits) value = 10 * value + (digit - '0');
  out = static_cast<int64_t>(is_negative ? 0 - value : value);
  return digits.size() <= 19 && value <= uint64_t{INT64_MAX} + is_negative;
}

// The nearest double to a number such as -1.5e3.
inline double to_double(std::string_view text) {
#ifdef __cpp_lib_to_chars
  double value;
  if (std::from_chars(text.data(), text.data() + text.size(), value).ec == std::errc())
    return value;
#endif
  // strtod also rounds to infinity and to zero. Its decimal point is the locale's, so it gets none.
  const size_t e = std::min(text.find_first_of("eE"), text.size());
  std::string digits(text.substr(0, e));
  long long exponent =
      e < text.size() ? std::strtoll(std::string(text.substr(e + 1)).c_str(), nullptr, 10) : 0;
  exponent = std::clamp(exponent, -(1LL << 40), 1LL << 40);
  if (const size_t point = digits.find('.'); point != std::string::npos) {
    digits.erase(point, 1);
    exponent -= static_cast<long long>(digits.size() - point);
  }
  return std::strtod((digits + 'e' + std::to_string(exponent)).c_str(), nullptr);
}

inline int64_t bits_of(double value) {
  int64_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

}  // namespace feedline
