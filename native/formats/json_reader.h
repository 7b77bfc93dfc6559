// Checks one JSON record and lists its tokens. It accepts what Python's `json.loads` does.
#pragma once

#include <limits>

#include "text.h"

namespace feedline::json {

// A wide integer is one that a double may round. Odd values fit no column, or no single one.
enum class Kind : uint8_t { kNull, kBool, kInt, kWide, kFloat, kString, kList, kObject, kOdd };

// A list's token is followed by its items, and an object's by each key and its value.
struct Token {
  Kind kind;
  bool has_lone_surrogate;
  uint32_t next;     // The token after this one and all that it contains.
  int64_t value;     // A boolean, an integer, a double's bits, or the length of `text`.
  const char* text;  // A string without its escapes.
};

class Reader {
 public:
  std::vector<Token> tokens;
  std::vector<std::string_view> members;  // The JSON text of each of the record's own values.

  explicit Reader(int most_nesting) : most_nesting_(most_nesting) {}

  // Whether the record is one JSON object.
  bool read(std::string_view record) {
    p_ = record.data(), end_ = p_ + record.size();
    tokens.clear(), members.clear();
    // No string is longer without its escapes, so tokens can point into this.
    if (unescaped_.size() < record.size()) unescaped_.resize(record.size());
    out_ = unescaped_.data();
    if (record.size() > UINT32_MAX || peek() != '{' || !value(0)) return false;
    peek();
    return p_ == end_;
  }

 private:
  static constexpr int64_t kExact = int64_t{1} << 53;
  static constexpr size_t kMostDigits = 4300;  // Python refuses longer integers.
  const int most_nesting_;
  const char *p_ = nullptr, *end_ = nullptr;
  std::vector<char> unescaped_;
  char* out_ = nullptr;

  char here() const { return p_ < end_ ? *p_ : '\0'; }

  char peek() {
    while (p_ < end_ && *p_ <= ' ' && (*p_ == ' ' || *p_ == '\t' || *p_ == '\r' || *p_ == '\n'))
      ++p_;
    return here();
  }

  bool take(char wanted) { return peek() == wanted && ++p_; }

  bool add(Kind kind, int64_t value, const char* text = nullptr, bool is_lone = false) {
    Token& token = tokens.emplace_back();
    token.kind = kind, token.has_lone_surrogate = is_lone, token.value = value, token.text = text;
    token.next = static_cast<uint32_t>(tokens.size());
    return true;
  }

  bool word(std::string_view text, Kind kind, int64_t value) {
    if (std::string_view(p_, end_ - p_).substr(0, text.size()) != text) return false;
    p_ += text.size();
    return add(kind, value);
  }

  bool value(int depth) {
    switch (peek()) {
      case '"': return string();
      case '{': return container(Kind::kObject, '}', depth + 1);
      case '[': return container(Kind::kList, ']', depth + 1);
      case 't': return word("true", Kind::kBool, 1);
      case 'f': return word("false", Kind::kBool, 0);
      case 'n': return word("null", Kind::kNull, 0);
      case 'N': return word("NaN", Kind::kFloat, bits_of(std::numeric_limits<double>::quiet_NaN()));
      default: return number();
    }
  }

  bool container(Kind kind, char closing, int depth) {
    if (depth > most_nesting_) return false;
    const size_t own = tokens.size();
    add(kind, 0), ++p_;
    if (take(closing)) return true;
    do {
      if (kind == Kind::kObject && !(peek() == '"' && string() && take(':'))) return false;
      const char* const start = p_;
      if (!value(depth)) return false;
      if (depth == 1) members.emplace_back(start, p_ - start);
    } while (take(','));
    tokens[own].next = static_cast<uint32_t>(tokens.size());
    return take(closing);
  }

  std::string_view digits() {
    const char *const start = p_, *p = p_;
    while (p < end_ && is_digit(*p)) ++p;
    p_ = p;
    return {start, static_cast<size_t>(p - start)};
  }

  bool number() {
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    const char* const start = p_;
    const bool is_negative = here() == '-' && ++p_;
    const std::string_view whole = digits();
    if (whole.empty())
      return word("Infinity", Kind::kFloat, bits_of(is_negative ? -kInfinity : kInfinity));
    if (whole[0] == '0' && whole.size() > 1) return false;
    const char* const after_whole = p_;
    if (here() == '.' && (++p_, digits().empty())) return false;
    if (here() == 'e' || here() == 'E') {
      ++p_;
      if (here() == '+' || here() == '-') ++p_;
      if (digits().empty()) return false;
    }
    if (p_ != after_whole)
      return add(Kind::kFloat, bits_of(to_double({start, static_cast<size_t>(p_ - start)})));
    int64_t value;
    if (!to_integer(whole, is_negative, value))
      return whole.size() <= kMostDigits && add(Kind::kOdd, 0);
    return add(value >= -kExact && value <= kExact ? Kind::kInt : Kind::kWide, value);
  }

  // Moves past the characters that stand for themselves.
  void skip_plain() {
    const char* p = p_;
    while (true) {
      for (; end_ - p >= 8; p += 8) {
        const uint64_t w = word_at(p);
        if ((w & kHighBits) | any_below(w, ' ') | any_equal(w, '"') | any_equal(w, '\\')) break;
      }
      while (p < end_ && static_cast<int8_t>(*p) >= ' ' && *p != '"' && *p != '\\') ++p;
      const char* const ascii_end = p;
      for (int step; p < end_ && (*p & 0x80) && (step = wide_character(p, end_));) p += step;
      if (p == ascii_end) break;
    }
    p_ = p;
  }

  bool string() {
    const char* start = ++p_;
    skip_plain();
    if (here() == '"') return add(Kind::kString, p_++ - start, start);
    char* const text = out_;
    bool is_lone = false;
    while (true) {
      out_ = std::copy(start, p_, out_);
      if (here() == '"') return ++p_, add(Kind::kString, out_ - text, text, is_lone);
      if (here() != '\\' || !escape(is_lone)) return false;
      start = p_;
      skip_plain();
    }
  }

  // The code of an escape such as \u00e9 at the current place, or -1.
  int32_t code_unit() const {
    if (end_ - p_ < 6 || p_[0] != '\\' || p_[1] != 'u') return -1;
    uint32_t code = 0;
    return std::from_chars(p_ + 2, p_ + 6, code, 16).ptr == p_ + 6 ? static_cast<int32_t>(code)
                                                                   : -1;
  }

  bool escape(bool& is_lone) {
    int32_t code = code_unit();
    if (code < 0) {
      constexpr std::string_view kWritten = "n\"\\/bfrt", kMeant = "\n\"\\/\b\f\r\t";
      ++p_;
      const auto found = std::find(kWritten.begin(), kWritten.end(), here());
      if (found == kWritten.end()) return false;
      *out_++ = kMeant[found - kWritten.begin()], ++p_;
      return true;
    }
    p_ += 6;
    if (code >> 10 == 0xD800 >> 10 && code_unit() >> 10 == 0xDC00 >> 10) {
      code = 0x10000 + ((code & 0x3FF) << 10) + (code_unit() & 0x3FF);
      p_ += 6;
    }
    is_lone |= code >> 11 == 0xD800 >> 11;
    constexpr uint8_t kLeads[] = {0, 0xC0, 0xE0, 0xF0};
    int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    *out_++ = static_cast<char>(kLeads[more] | code >> 6 * more);
    while (more--) *out_++ = static_cast<char>(0x80 | (code >> 6 * more & 0x3F));
    return true;
  }
};

}  // namespace feedline::json
