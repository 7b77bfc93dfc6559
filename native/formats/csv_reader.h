// Cuts delimited text into records and cells.
#pragma once

#include <tuple>

#include "text.h"

namespace feedline::csv {

// The delimiter, and whether the file is quoted, escaped, and has a space after each delimiter.
using Dialect = std::tuple<uint8_t, bool, bool, bool>;

class Reader {
 public:
  std::vector<std::string_view> cells;  // Of the latest record, without quotes and escapes.
  std::string_view record;
  bool is_cut_off = false;  // Whether the text ended within quotation marks.

  Reader(std::string_view text, const Dialect& dialect)
      : text_(text), p_(text.data()), end_(p_ + text.size()), next_(p_) {
    std::tie(delimiter_, is_quoted_, is_escaped_, is_spaced_) = dialect;
  }

  // Where the next record begins. It is short of the end if that record's quotes are wrong.
  size_t offset() const { return next_ - text_.data(); }

  bool next() {
    if (p_ == end_) return false;
    cells.clear();
    out_ = unescaped_.get();
    do {
      if (is_quoted_ && p_ < end_ && *p_ == '"') {
        if (!quoted_cell()) return false;
      } else {
        bare_cell();
      }
      while (is_spaced_ && cells.back().substr(0, 1) == " ") cells.back().remove_prefix(1);
    } while (take(delimiter_));
    record = {next_, static_cast<size_t>(p_ - next_)};
    const bool has_return = take('\r');
    if (!take('\n') && !has_return && p_ < end_) return false;
    next_ = p_;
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
  const char *p_, *const end_, *next_;
  char delimiter_;
  bool is_quoted_, is_escaped_, is_spaced_;
  std::unique_ptr<char[]> unescaped_;
  char* out_ = nullptr;

  bool take(char wanted) { return p_ < end_ && *p_ == wanted && ++p_; }

  // Other backslashes stay, as in C:\data.
  bool is_escape() const {
    return *p_ == '\\' && end_ - p_ > 1 && (p_[1] == '"' || p_[1] == '\\' || p_[1] == delimiter_);
  }

  // A cell is a view of the text, until a character has to be dropped from it.
  struct Cell {
    const char* rest;
    char* copy = nullptr;
  };

  // Drops the character at the current place, and keeps the one after it whatever it is.
  void drop_one(Cell& cell) {
    if (!unescaped_) unescaped_.reset(out_ = new char[text_.size()]);
    if (!cell.copy) cell.copy = out_;
    out_ = std::copy(cell.rest, p_, out_);
    cell.rest = p_ + 1, p_ += 2;
  }

  void finish(const Cell& cell) {
    if (!cell.copy) return void(cells.emplace_back(cell.rest, p_ - cell.rest));
    out_ = std::copy(cell.rest, p_, out_);
    cells.emplace_back(cell.copy, out_ - cell.copy);
  }

  // Where the cell ends, or has a backslash that may escape.
  const char* next_stop(const char* p) const {
    for (; end_ - p >= 8 && !is_escaped_; p += 8) {
      const uint64_t word = word_at(p);
      if (const uint64_t marks =
              any_equal(word, delimiter_) | any_equal(word, '\n') | any_equal(word, '\r'))
        return p + first_marked(marks);
    }
    while (p < end_ && *p != delimiter_ && *p != '\n' && *p != '\r' && !(is_escaped_ && *p == '\\'))
      ++p;
    return p;
  }

  void bare_cell() {
    Cell cell{p_};
    while ((p_ = next_stop(p_)) < end_ && *p_ == '\\' && *p_ != delimiter_)
      is_escape() ? drop_one(cell) : void(++p_);
    finish(cell);
  }

  bool quoted_cell() {
    Cell cell{++p_};
    while (true) {
      if (is_escaped_) {
        while (p_ < end_ && *p_ != '"' && *p_ != '\\') ++p_;
      } else {
        p_ = text_.data() + std::min(text_.find('"', p_ - text_.data()), text_.size());
      }
      if (p_ == end_) return is_cut_off = true, false;
      if (is_escape() || (*p_ == '"' && end_ - p_ > 1 && p_[1] == '"')) {
        drop_one(cell);
      } else if (*p_ == '"') {
        return finish(cell), ++p_, true;
      } else {
        ++p_;
      }
    }
  }
};

}  // namespace feedline::csv
