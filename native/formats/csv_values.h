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

inline size_t count_digits(const char* start, const char* end) {
  const char* p = start;
  for (; end - p >= 8; p += 8) {
    const uint64_t word = word_at(p);
    const uint64_t others = word | (word + (0x80 - ':') * kEachByte) | (word - '0' * kEachByte);
    if (others & kHighBits) return p - start + first_marked(others & kHighBits);
  }
  while (p < end && is_digit(*p)) ++p;
  return p - start;
}

inline std::string_view take_digits(std::string_view& text) {
  const std::string_view digits(text.data(), count_digits(text.data(), text.data() + text.size()));
  text.remove_prefix(digits.size());
  return digits;
}

// Most numbers are written as -12 or 0.5, and are told apart here before `Number` is needed.
struct Usual {
  std::string_view whole;  // Empty for any other cell.
  size_t decimals = 0;

  explicit Usual(std::string_view cell) {
    const char *const end = cell.data() + cell.size(), *start = cell.data();
    start += start < end && *start == '-';
    const char* const point = start + count_digits(start, end);
    if (point < end && *point == '.') decimals = count_digits(point + 1, end);
    // Leading zeros may mark an id, and longer integers may not fit a double.
    const auto digits = static_cast<size_t>(point - start);
    if (point + decimals + (decimals > 0) == end && digits <= 15 && (digits < 2 || *start != '0'))
      whole = {start, digits};
  }
};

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
