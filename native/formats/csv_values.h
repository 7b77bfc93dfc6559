// The ways in which a cell may write a number, a boolean or a missing value.
// Both the scan and the conversion go by these, so a column always fits the type that it was given.
#pragma once

#include <cmath>
#include <initializer_list>
#include <iterator>

#include "text.h"

namespace feedline::csv {

using Words = std::initializer_list<std::string_view>;

constexpr std::string_view kNoBreakSpace = "\xc2\xa0", kNarrowSpace = "\xe2\x80\xaf";
constexpr std::string_view kApostrophe = "\xe2\x80\x99", kMinus = "\xe2\x88\x92";

// Removes the first of the words that the text begins with.
inline bool take(std::string_view& text, Words words) {
  for (const std::string_view word : words)
    if (text.substr(0, word.size()) == word) return text.remove_prefix(word.size()), true;
  return false;
}

inline bool take_last(std::string_view& text, Words words) {
  for (const std::string_view word : words)
    if (text.size() >= word.size() && text.substr(text.size() - word.size()) == word)
      return text.remove_suffix(word.size()), true;
  return false;
}

inline std::string_view take_digits(std::string_view& text) {
  const auto stop = std::find_if_not(text.begin(), text.end(), is_digit);
  const std::string_view digits = text.substr(0, stop - text.begin());
  text.remove_prefix(digits.size());
  return digits;
}

// Most numbers are written as -12 or 0.5, and are told apart here before `Number` is needed.
struct Usual {
  bool is_valid = false, is_negative;
  size_t wholes, decimals = 0;  // The numbers of digits before the point and after it.
  uint64_t digits = 0;          // All of them as one number, if they are at most 19.

  // The cell is one of `Reader`'s. It is read eight characters at a time.
  explicit Usual(std::string_view cell) : is_negative(*cell.data() == '-' && !cell.empty()) {
    const char* const start = cell.data() + is_negative;
    const size_t size = wholes = cell.size() - is_negative;
    if (!size || !add(start, 0, std::min<size_t>(size, 8), size)) return;
    for (size_t done = 8; done < size; done += 8)
      if (!add(start, done, std::min<size_t>(size - done, 8), size)) return;
    // Leading zeros may mark an id, and longer integers may not fit a double.
    is_valid = wholes && wholes <= 15 && (wholes == 1 || *start != '0');
  }

  int64_t integer() const { return static_cast<int64_t>(is_negative ? 0 - digits : digits); }

  double value(std::string_view cell) const {
    if (wholes + decimals > 15) return to_double(cell);
    // Both are exact as doubles, so the quotient is rounded once.
    const double size = static_cast<double>(static_cast<int64_t>(digits)) / kTens[decimals];
    return is_negative ? -size : size;
  }

 private:
  static constexpr int64_t kTens[] = {
      1,           10,           100,           1000,           10000,
      100000,      1000000,      10000000,      100000000,      1000000000,
      10000000000, 100000000000, 1000000000000, 10000000000000, 100000000000000};

  // Adds up to eight of the number's `size` characters, and says whether they are usual.
  bool add(const char* start, size_t done, size_t count, size_t size) {
    // Each digit becomes its value, and zeros come in ahead of them.
    uint64_t values = (word_at(start + done) ^ '0' * kEachByte) << (64 - 8 * count);
    if (const uint64_t others = (values | (values + (0x80 - 10) * kEachByte)) & kHighBits) {
      const size_t point = done + count - 8 + lowest_bit(others) / 8;
      if (start[point] != '.' || others & (others - 1) || decimals || point + 1 == size)
        return false;
      wholes = point, decimals = size - point - 1, --count;
      const uint64_t before = (others >> 7) - 1, after = ~(2 * others - 1);
      values = (values & before) << 8 | (values & after);
    }
    digits = digits * kTens[count] + joined(values);
    return true;
  }

  // Joins neighbouring digits into pairs, the pairs into fours, and those into one number.
  static uint64_t joined(uint64_t digits) {
    const uint64_t pairs = digits * (1 + (10 << 8)) >> 8 & 0x00FF00FF00FF00FF;
    const uint64_t fours = pairs * (1 + (100 << 16)) >> 16 & 0x0000FFFF0000FFFF;
    return fours * (1 + (uint64_t{10000} << 32)) >> 32;
  }
};

// Most text begins and ends with a letter. Then only a few short words are anything else.
inline bool is_plain_text(std::string_view cell) {
  const auto is_letter = [](char c) { return (c | 0x20) >= 'a' && (c | 0x20) <= 'z'; };
  if (cell.empty() || !is_letter(cell.front()) || !is_letter(cell.back())) return false;
  const char first = static_cast<char>(cell.front() | 0x20);
  return cell.size() > 8 || (first != 'f' && first != 'i' && first != 'n' && first != 't');
}

inline bool is_one_of(std::string_view text, Words words) {
  return std::find(words.begin(), words.end(), text) != words.end();
}

// Whether the text is this lower-case word, in any case.
inline bool spells(std::string_view text, std::string_view word) {
  return std::equal(text.begin(), text.end(), word.begin(), word.end(),
                    [](char one, char other) { return (one | 0x20) == other; });
}

inline std::string_view trimmed(std::string_view cell) {
  const auto may_be_space = [](char c) { return static_cast<int8_t>(c) <= ' '; };
  if (cell.empty() || !(may_be_space(cell.front()) || may_be_space(cell.back()))) return cell;
  const Words spaces = {" ", "\t", kNoBreakSpace, kNarrowSpace};
  while (take(cell, spaces) || take_last(cell, spaces)) continue;
  return cell;
}

inline bool is_nan(std::string_view cell) { return is_one_of(cell, {"NaN", "nan", "NAN"}); }

inline bool is_missing(std::string_view cell) {
  if (!cell.empty() && (cell.size() > 4 || is_digit(cell.back()))) return false;
  return is_nan(cell) ||
         is_one_of(cell, {"", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "\\N"});
}

inline bool take_grouping(std::string_view& text) {
  return take(text, {"'", kNoBreakSpace, kNarrowSpace, kApostrophe});
}

// A number such as -1,234.5e3, in its parts.
struct Number {
  bool is_valid = false, is_negative = false, is_infinite = false, has_mark = false;
  bool is_plain = true;                        // Whether it is written as C would write it.
  std::string_view whole, fraction, exponent;  // `whole` includes the marks between thousands.

  // `mark` is the decimal mark. The other of "." and "," may group thousands.
  Number(std::string_view text, char mark) {
    if (!text.empty() && !is_digit(text[0])) {
      is_negative = text[0] == '-' || text.substr(0, 3) == kMinus;
      is_plain = text[0] == '-' || text[0] == '.';
      take(text, {"-", "+", kMinus});
      if ((is_valid = is_infinite = spells(text, "inf") || spells(text, "infinity"))) return;
    }
    whole = take_digits(text);
    bool is_spaced = false;
    if (!text.empty() && text[0] != mark && !whole.empty() && whole.size() <= 3 &&
        whole[0] != '0') {
      is_spaced = text[0] == ' ';
      while (is_spaced ? take(text, {" "})
                       : take(text, {mark == '.' ? "," : "."}) || take_grouping(text)) {
        if (take_digits(text).size() != 3) return;
        is_plain = false;
      }
      whole = {whole.data(), static_cast<size_t>(text.data() - whole.data())};
    }
    if ((has_mark = !text.empty() && text[0] == mark)) {
      text.remove_prefix(1);
      fraction = take_digits(text);
      is_plain &= mark == '.';
    }
    // Without a fraction, "1 234" may as well be two numbers.
    if (fraction.empty() && (whole.empty() || is_spaced)) return;
    exponent = text;
    if (!text.empty() && take(text, {"e", "E"}) &&
        (take(text, {"-", "+"}), take_digits(text).empty()))
      return;
    is_valid = text.empty();
  }

  bool is_whole() const { return is_valid && !is_infinite && !has_mark && exponent.empty(); }

  // As `is_whole`, but 2.0 counts too.
  bool is_integral() const {
    return is_valid && !whole.empty() && exponent.empty() &&
           fraction.find_first_not_of('0') == fraction.npos;
  }

  std::string whole_digits() const {
    std::string digits;
    std::copy_if(whole.begin(), whole.end(), std::back_inserter(digits), is_digit);
    return digits;
  }

  bool integer(int64_t& out) const {
    return is_plain ? to_integer(whole, is_negative, out)
                    : to_integer(whole_digits(), is_negative, out);
  }

  // `text` is what it was made from.
  double value(std::string_view text) const {
    if (is_infinite) return is_negative ? -HUGE_VAL : HUGE_VAL;
    if (is_plain) return to_double(text);
    return to_double(
        ((is_negative ? "-" : "") + whole_digits() + '.').append(fraction).append(exponent));
  }
};

inline bool take_unit(std::string_view& text) {
  if (take(text, {"%", "USD", "EUR", "GBP", "CHF"})) return true;
  std::string_view rest = text;  // A currency sign may follow a country, as in US$.
  for (int n = 0; n < 2 && !rest.empty() && rest[0] >= 'A' && rest[0] <= 'Z'; ++n)
    rest.remove_prefix(1);
  // The block of currency signs begins at U+20A0.
  if (rest.size() >= 3 && rest.substr(0, 2) == "\xe2\x82" && static_cast<uint8_t>(rest[2]) >= 0xA0)
    return text = rest.substr(3), true;
  const Words others = {"$", "\xc2\xa2", "\xc2\xa3", "\xc2\xa5", "\xe0\xb8\xbf", "\xef\xbf\xa5"};
  return take(rest, others) && (text = rest, true);
}

// Whether the text is a number with a unit, such as $12.5, (3 EUR) or 12%.
inline bool is_amount(std::string_view text) {
  take(text, {"("}), take_last(text, {")"}), take(text, {"-", "+", kMinus});
  const bool has_unit_first = take_unit(text);
  if (has_unit_first) text = trimmed(text), take(text, {"-", "+", kMinus});
  take(text, {".", ","});
  if (take_digits(text).empty()) return false;
  while (take(text, {".", ",", " "}) || take_grouping(text)) take_digits(text);
  return (has_unit_first || take_unit(text)) && text.empty();
}

}  // namespace feedline::csv
