// Cuts delimited text into records and cells.
#pragma once

#include <tuple>

#include "text.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace feedline::csv {

// The delimiter, and whether the file is quoted, escaped, and has a space after each delimiter.
using Dialect = std::tuple<uint8_t, bool, bool, bool>;

// Gives in turn the places of the characters that may end a cell or be dropped from it.
class Stops {
 public:
  static constexpr size_t kBlock = 64;

  // A block of newlines must follow the text.
  Stops(char* text, char delimiter, char escape) : block_(text) {
    const char wanted[] = {delimiter, escape, '"', '\n', '\r'};
    for (size_t i = 0; i < sizeof wanted; ++i) std::fill_n(wanted_[i], 16, wanted[i]);
    bits_ = marked();
  }

  char* next() {
    while (!bits_) block_ += kBlock, bits_ = marked();
    char* const place = block_ + lowest_bit(bits_);
    bits_ &= bits_ - 1;
    return place;
  }

 private:
  char* block_;
  alignas(16) char wanted_[5][16];
  uint64_t bits_;  // One for each stop of the block that is still to come.

  uint64_t marked() const {
    uint64_t bits = 0;
#ifdef __SSE2__
    for (size_t i = 0; i < kBlock; i += 16) {
      const __m128i text = _mm_loadu_si128(reinterpret_cast<const __m128i*>(block_ + i));
      __m128i flags = _mm_setzero_si128();
      for (const auto& copies : wanted_)
        flags |= _mm_cmpeq_epi8(text, _mm_load_si128(reinterpret_cast<const __m128i*>(copies)));
      bits |= static_cast<uint64_t>(_mm_movemask_epi8(flags)) << i;
    }
#else
    char flags[kBlock] = {};  // Compilers fill this with vector instructions.
    for (size_t i = 0; i < kBlock; ++i)
      for (const auto& copies : wanted_) flags[i] |= block_[i] == copies[0];
    // The product's highest byte has a bit for each of eight flags.
    for (size_t i = 0; i < kBlock; i += 8)
      bits |= word_at(flags + i) * 0x0102040810204080 >> 56 << i;
#endif
    return bits;
  }
};

class Reader {
 public:
  // Of the latest record, without quotes and escapes. A word may be read past the end of each.
  std::vector<std::string_view> cells;
  std::string_view record;
  bool is_cut_off = false;  // Whether the text ended within quotation marks.
  size_t newlines = 0;

  Reader(std::string_view text, const Dialect& dialect)
      : text_(text),
        copy_(padded(text)),
        next_(copy_.get()),
        end_(next_ + text.size()),
        stops_(next_, std::get<0>(dialect), std::get<2>(dialect) ? '\\' : '"') {
    std::tie(delimiter_, is_quoted_, is_escaped_, is_spaced_) = dialect;
  }

  // Where the next record begins. It is short of the end if that record's quotes are wrong.
  size_t offset() const { return next_ - copy_.get(); }

  // Reads a record. Once it has said that there is none, it must not be called again.
  bool next() {
    if (next_ == end_) return false;
    const char delimiter = delimiter_;
    char *start = next_, *p;
    cells.clear();
    do {
      p = stops_.next();
      if (*p == delimiter || *p == '\n') {
        cells.emplace_back(start, p - start);
      } else if (!(p = add_unusual_cell(start, p))) {
        return false;
      }
      start = p + 1;
    } while (*p == delimiter);
    if (is_spaced_)
      for (std::string_view& cell : cells)
        cell.remove_prefix(std::min(cell.find_first_not_of(' '), cell.size()));
    record = {text_.data() + offset(), static_cast<size_t>(p - next_)};
    if (p[0] == '\r' && p[1] == '\n') p = stops_.next();
    newlines += *p == '\n' && p < end_;
    next_ = std::min(p + 1, end_);
    return true;
  }

  enum class Row { kKept, kBlank, kEmpty, kRagged };

  // What the latest record is, in a file of `width` columns. Only a kept one is a row.
  Row judge(size_t width, bool keep_blank) const {
    if (record.empty() && !(keep_blank && width == 1)) return Row::kEmpty;
    if (cells.size() != width) {
      const char filler[] = {delimiter_, '"', ' ', '\t', '\x1a'};
      const bool is_empty = record.find_first_not_of(filler, 0, sizeof filler) == record.npos;
      return is_empty ? Row::kEmpty : Row::kRagged;
    }
    // A lone "" is a value, as pandas writes a null there.
    if (keep_blank || (width == 1 && cells[0].empty())) return Row::kKept;
    for (const std::string_view cell : cells)
      for (const char c : cell)
        if (c != ' ' && c != '\t' && c != '\x1a') return Row::kKept;
    return Row::kBlank;
  }

 private:
  const std::string_view text_;
  const std::unique_ptr<char[]> copy_;  // Cells lose their escapes in place.
  char *next_, *end_;
  Stops stops_;
  char delimiter_;
  bool is_quoted_, is_escaped_, is_spaced_;

  static char* padded(std::string_view text) {
    char* const copy = new char[text.size() + Stops::kBlock];
    std::fill_n(std::copy(text.begin(), text.end(), copy), Stops::kBlock, '\n');
    return copy;
  }

  bool ends_cell(const char* p) const { return *p == delimiter_ || *p == '\n' || *p == '\r'; }

  // Other backslashes stay, as in C:\data.
  bool is_escape(const char* p) const {
    return is_escaped_ && *p == '\\' && (p[1] == '"' || p[1] == '\\' || p[1] == delimiter_);
  }

  // `p` is the cell's first stop. Gives the stop that ends it, or null if its quotes are wrong.
  char* add_unusual_cell(char* start, char* p) {
    const bool is_quoted = is_quoted_ && *start == '"';
    if (is_quoted) ++start, p = stops_.next();
    char *rest = start, *out = start;
    const auto keep_rest = [&] { out = out == rest ? p : std::copy(rest, p, out); };
    for (; is_quoted || !ends_cell(p); p = stops_.next()) {
      if (p == end_) return is_cut_off = true, nullptr;
      newlines += *p == '\n';
      const bool is_mark = is_quoted && *p == '"';
      if (is_mark && p[1] != '"') break;
      // This character is dropped, and the stop after it is kept as text.
      if (is_mark || is_escape(p)) keep_rest(), rest = stops_.next();
    }
    keep_rest();
    cells.emplace_back(start, out - start);
    return !is_quoted ? p : ends_cell(p + 1) ? stops_.next() : nullptr;
  }
};

// Whether the quotation marks of a text without escapes show that all its records are whole.
// It goes from mark to mark, which is several times as fast as reading the cells.
inline bool closes_its_quotes(std::string_view text, char delimiter) {
  const auto is_border = [&](size_t at) {
    return at >= text.size() || text[at] == delimiter || text[at] == '\n' || text[at] == '\r';
  };
  for (size_t at = 0; (at = text.find('"', at)) != text.npos; ++at) {
    if (at && !is_border(at - 1)) continue;
    do {
      if ((at = text.find('"', at + 1)) == text.npos) return false;
    } while (++at < text.size() && text[at] == '"');
    if (!is_border(at)) return false;
  }
  return true;
}

}  // namespace feedline::csv
