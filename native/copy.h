// Byte movers shared by the kernels. They trust their arguments and never touch Python.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "arrays.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace feedline {

constexpr npy_intp kCacheLine = 64;

// Asks for the start of a row ahead of its copy. Past a page, the processor does that itself.
inline void prefetch([[maybe_unused]] const char* data, [[maybe_unused]] npy_intp bytes) {
#if defined(__GNUC__)
  for (npy_intp at = 0; at < std::min<npy_intp>(bytes, 4096); at += kCacheLine)
    __builtin_prefetch(data + at);
#endif
}

// Asks for a line only as far as the second cache, which can await more lines than the first.
inline void prefetch_far([[maybe_unused]] const char* data) {
#if defined(__GNUC__)
  __builtin_prefetch(data, 0, 2);
#endif
}

// Copies long rows that lie far apart. Each line that it moves asks for one of a later row, as a
// burst of such requests would only stall. Output too large to stay in the cache goes past it,
// which saves reading every line before it is overwritten.
class RowMover {
 public:
  static bool suits(npy_intp bytes) { return bytes >= 8 * kCacheLine && bytes <= 64 * 1024; }

  explicit RowMover(npy_intp output_bytes) : past_cache_(output_bytes >= 4 * 1024 * 1024) {}

  ~RowMover() {
#if defined(__SSE2__)
    if (past_cache_) _mm_sfence();
#endif
  }

  // `next` has at least `next_bytes` to come.
  void move(char* out, const char* in, npy_intp bytes, const char* next,
            npy_intp next_bytes) const {
    npy_intp at = (0 - reinterpret_cast<uintptr_t>(out)) % kCacheLine;
    std::memcpy(out, in, at);
    for (; at + kCacheLine <= bytes; at += kCacheLine) {
      if (at < next_bytes) prefetch_far(next + at);
      move_line(out + at, in + at);
    }
    std::memcpy(out + at, in + at, bytes - at);
  }

  // Moves rows `first` up to `last`, of `count` equally long ones that begin at `row(i)`. They go
  // several at a time, since memory serves several places at once faster than one after another.
  template <typename Row>
  char* move_equal(char* out, npy_intp bytes, size_t first, size_t last, size_t count,
                   Row row) const {
    const auto later = [&](size_t i) { return row(std::min(i + kTogether, count - 1)); };
    for (; first + kTogether <= last; first += kTogether, out += kTogether * bytes) {
      const char *in[kTogether], *next[kTogether];
      char* to[kTogether];
      npy_intp lines = bytes / kCacheLine;
      for (size_t i = 0; i < kTogether; ++i) {
        char* const start = out + i * bytes;
        const npy_intp head = (0 - reinterpret_cast<uintptr_t>(start)) % kCacheLine;
        std::memcpy(start, row(first + i), head);
        to[i] = start + head, in[i] = row(first + i) + head, next[i] = later(first + i);
        lines = std::min(lines, (bytes - head) / kCacheLine);
      }
      const npy_intp done = lines * kCacheLine;
      for (npy_intp at = 0; at < done; at += kCacheLine)
        for (size_t i = 0; i < kTogether; ++i) {
          prefetch_far(next[i] + at);
          move_line(to[i] + at, in[i] + at);
        }
      for (size_t i = 0; i < kTogether; ++i) {
        prefetch_far(next[i] + bytes - 1);
        std::memcpy(to[i] + done, in[i] + done, out + (i + 1) * bytes - to[i] - done);
      }
    }
    for (; first < last; ++first, out += bytes) move(out, row(first), bytes, later(first), bytes);
    return out;
  }

 private:
  static constexpr size_t kTogether = 4;

  void move_line(char* out, const char* in) const {
#if defined(__SSE2__)
    if (past_cache_) {
      for (int i = 0; i < 4; ++i)
        _mm_stream_si128(reinterpret_cast<__m128i*>(out) + i,
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(in) + i));
      return;
    }
#endif
    std::memcpy(out, in, kCacheLine);
  }

  bool past_cache_;
};

// One number for each axis. The usual few are held in place, as a batch has hundreds of these.
class Axes {
 public:
  Axes(const npy_intp* values, size_t size) : size_(size) {
    if (size > few_.size())
      many_.assign(values, values + size);
    else
      std::copy_n(values, size, few_.begin());
  }

  size_t size() const { return size_; }
  const npy_intp* begin() const { return size_ > few_.size() ? many_.data() : few_.data(); }
  const npy_intp* end() const { return begin() + size_; }
  npy_intp operator[](size_t axis) const { return begin()[axis]; }

 private:
  size_t size_;
  std::array<npy_intp, 4> few_{};
  Shape many_;
};

// The layout of an array, copied so that it stays valid without the GIL.
struct Block {
  const char* data;
  npy_intp item;
  Axes shape;
  Axes strides;
  size_t dense_from;     // axes from this one on are contiguous
  npy_intp dense_bytes;  // and hold this many bytes

  explicit Block(PyArrayObject* array)
      : data(PyArray_BYTES(array)),
        item(PyArray_ITEMSIZE(array)),
        shape(PyArray_DIMS(array), PyArray_NDIM(array)),
        strides(PyArray_STRIDES(array), PyArray_NDIM(array)),
        dense_from(shape.size()),
        dense_bytes(item) {
    while (dense_from > 0 && (shape[dense_from - 1] == 1 || strides[dense_from - 1] == dense_bytes))
      dense_bytes *= shape[--dense_from];
  }

  npy_intp bytes_from(size_t axis) const {
    npy_intp bytes = item;
    for (; axis < shape.size(); ++axis) bytes *= shape[axis];
    return bytes;
  }
};

template <size_t Size>
char* copy_each(char* out, const char* in, npy_intp count, npy_intp stride) {
  for (npy_intp i = 0; i < count; ++i) std::memcpy(out + i * Size, in + i * stride, Size);
  return out + count * Size;
}

// Writes `count` entries of `axis`, the first at `in`, contiguously. Returns the end of the output.
inline char* copy_entries(char* out, const char* in, const Block& block, size_t axis,
                          npy_intp count) {
  const npy_intp stride = block.strides[axis];
  if (axis + 1 < block.dense_from) {
    for (npy_intp i = 0; i < count; ++i)
      out = copy_entries(out, in + i * stride, block, axis + 1, block.shape[axis + 1]);
    return out;
  }
  const npy_intp entry = block.bytes_from(axis + 1);
  if (stride == entry || count == 1) {
    std::memcpy(out, in, count * entry);
    return out + count * entry;
  }
  switch (entry) {
    case 1: return copy_each<1>(out, in, count, stride);
    case 2: return copy_each<2>(out, in, count, stride);
    case 4: return copy_each<4>(out, in, count, stride);
    case 8: return copy_each<8>(out, in, count, stride);
  }
  for (npy_intp i = 0; i < count; ++i) std::memcpy(out + i * entry, in + i * stride, entry);
  return out + count * entry;
}

// One element's bytes, repeated to fill padding.
class Filler {
 public:
  explicit Filler(const nb::bytes& element) : element_(element.c_str(), element.size()) {
    one_byte_ = !element_.empty() && element_.find_first_not_of(element_[0]) == std::string::npos;
  }

  bool fits(npy_intp item) const { return static_cast<npy_intp>(element_.size()) == item; }

  char* put(char* out) const {
    if (element_.size() == 4)  // a constant size becomes one move
      std::memcpy(out, element_.data(), 4);
    else
      std::memcpy(out, element_.data(), element_.size());
    return out + element_.size();
  }

  char* fill(char* out, npy_intp bytes) const {
    if (bytes == 0) return out;
    if (one_byte_) {
      std::memset(out, element_[0], bytes);
    } else {
      npy_intp done = element_.size();
      std::memcpy(out, element_.data(), done);
      for (; done < bytes; done *= 2) std::memcpy(out + done, out, std::min(done, bytes - done));
    }
    return out + bytes;
  }

 private:
  std::string element_;
  bool one_byte_;
};

}  // namespace feedline
