// Delimited text: where its records end, what types its columns can have, and their values.
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "csv_reader.h"
#include "csv_values.h"

namespace feedline {
namespace csv {
namespace {

// Where the whole records end, and whether the rest is only cut off within quotation marks.
nb::tuple whole_records(nb::handle data, const Dialect& dialect) {
  const std::string_view text = bytes_of(data);
  const auto [delimiter, is_quoted, is_escaped, is_spaced] = dialect;
  size_t end = text.size();
  bool is_cut_off = false;
  if (is_quoted) {
    nb::gil_scoped_release unlocked;
    if (is_escaped ? text.find('"') != text.npos : !closes_its_quotes(text, delimiter)) {
      Reader reader(text, dialect);
      while (reader.next()) continue;
      end = reader.offset(), is_cut_off = reader.is_cut_off;
    }
  }
  return nb::make_tuple(end, is_cut_off);
}

// formats/text/csv_evidence.py has the names of these, in the same order.
enum Count {
  kWritten,
  kFilled,
  kPoint,
  kComma,
  kWholePoint,
  kWholeComma,
  kZeroOrOne,
  kBool,
  kAmount,
  kPadded,
  kHuge,
  kCounts
};
enum Example {
  kNotPoint,
  kNotComma,
  kHasPoint,
  kHasComma,
  kAnAmount,
  kRounded,
  kExponent,
  kExamples
};

class Evidence {
 public:
  std::vector<int64_t> counts;
  std::vector<std::tuple<size_t, int, std::string, int64_t>> examples;
  int64_t rows = 0;

  explicit Evidence(std::string_view has_example)
      : counts(has_example.size() / kExamples * kCounts), has_example_(has_example) {}

  void add(size_t column, std::string_view cell) {
    const Usual usual(cell);
    const char* const has = &has_example_[column * kExamples];
    int64_t* const count = &counts[column * kCounts];
    if (!usual.is_valid) {
      if (!(has[kNotPoint] && has[kNotComma] && is_plain_text(cell))) return add_any(column, cell);
      return void((++count[kWritten], ++count[kFilled]));
    }
    if (usual.decimals && !(has[kHasPoint] && has[kNotComma])) return add_any(column, cell);
    ++count[kWritten], ++count[kFilled], ++count[kPoint];
    // 1.234 is a whole number with a decimal comma too.
    const bool is_grouped =
        (usual.decimals == 3) & (usual.wholes <= 3) & (cell[usual.is_negative] != '0');
    const bool is_whole = !usual.decimals;
    if (!(is_whole | is_grouped)) return;
    ++count[kComma], ++count[kWholeComma], count[kWholePoint] += is_whole;
    count[kZeroOrOne] += cell.size() == 1 && cell[0] <= '1';
  }

 private:
  std::string has_example_;

  void add_any(size_t column, std::string_view cell) {
    int64_t* const count = &counts[column * kCounts];
    count[kWritten] += !cell.empty();
    if (is_missing(cell = trimmed(cell))) return;
    ++count[kFilled];
    const auto note = [&](Example example, bool applies) {
      if (applies && !has_example_[column * kExamples + example]) {
        has_example_[column * kExamples + example] = true;
        examples.emplace_back(column, example, cell.substr(0, 200), rows);
      }
    };
    const Number point(cell, '.');
    // With a decimal comma, a number without marks is the same, and only 1.234 is another one.
    const bool is_same = point.is_valid && point.is_plain && !point.has_mark;
    const bool is_other = !point.is_valid || !point.is_plain || point.fraction.size() == 3;
    const Number comma = is_same ? point : Number(is_other ? cell : "", ',');
    count[kPoint] += point.is_valid, count[kWholePoint] += point.is_whole();
    count[kComma] += comma.is_valid, count[kWholeComma] += comma.is_whole();
    note(kNotPoint, !point.is_valid), note(kNotComma, !comma.is_valid);
    if (!point.is_valid && !comma.is_valid) {
      const bool has_unit = is_amount(cell);
      count[kBool] += spells(cell, "true") || spells(cell, "false"), count[kAmount] += has_unit;
      return note(kAnAmount, has_unit);
    }
    const Number& number = point.is_valid ? point : comma;
    note(kHasPoint,
         point.is_valid && point.is_plain ? point.has_mark : cell.find('.') != cell.npos);
    note(kHasComma, !(point.is_valid && point.is_plain) && cell.find(',') != cell.npos);
    count[kZeroOrOne] += cell.size() == 1 && cell[0] <= '1';
    count[kPadded] += cell.size() > 1 && cell[0] == '0' && is_digit(cell[1]);
    if (number.whole.size() > 15 && number.is_integral() &&
        std::all_of(number.whole.begin(), number.whole.end(), is_digit)) {
      int64_t value;
      const bool fits = number.integer(value);
      count[kHuge] += number.is_whole() && (!fits || cell.size() > 20);
      const auto rounded = static_cast<double>(value);
      note(kRounded, !fits || rounded >= 0x1p63 || static_cast<int64_t>(rounded) != value);
    }
    if (!number.exponent.empty()) {
      // 123456e7 is likelier a hexadecimal id.
      const bool is_id = cell.size() >= 6 && is_digit(cell[0]) && !number.has_mark &&
                         number.is_plain && is_digit(number.exponent[1]);
      note(kExponent, is_id || (number.exponent.size() > 3 && number.exponent[1] != '-' &&
                                std::isinf(number.value(cell))));
    }
  }
};

nb::tuple survey_csv(nb::handle data, const Dialect& dialect, bool keep_blank,
                     nb::handle has_example) {
  const std::string_view text = bytes_of(data);
  const size_t width = bytes_of(has_example).size() / kExamples;
  Evidence evidence(bytes_of(has_example));
  std::vector<std::pair<std::string_view, size_t>> ragged;
  std::optional<int64_t> first_blank;
  std::string last_label;
  size_t end, newlines;
  {
    nb::gil_scoped_release unlocked;
    Reader reader(text, dialect);
    std::string_view label;
    while (reader.next()) {
      const Reader::Row row = reader.judge(width, keep_blank);
      if (row == Reader::Row::kRagged) ragged.emplace_back(reader.record, reader.cells.size());
      if (row == Reader::Row::kBlank && !first_blank) first_blank = evidence.rows;
      if (row != Reader::Row::kKept) continue;
      for (size_t column = 0; column < width; ++column) evidence.add(column, reader.cells[column]);
      label = reader.cells[0].substr(0, 40);
      ++evidence.rows;
    }
    end = reader.offset(), newlines = reader.newlines, last_label = label;
  }
  nb::list examples, ragged_rows;
  for (const auto& [column, example, value, row] : evidence.examples)
    examples.append(nb::make_tuple(column, example, to_str(value, "ignore"), row));
  for (const auto& [record, fields] : ragged)
    ragged_rows.append(
        nb::make_tuple(record.data() - text.data(), to_str(record, "replace"), fields));
  return nb::make_tuple(end, evidence.rows, newlines, to_array(std::move(evidence.counts)),
                        examples, ragged_rows, first_blank ? nb::cast(*first_blank) : nb::none(),
                        to_str(last_label, "ignore"));
}

// One column's values, without its nulls.
struct Column {
  enum Kind { kInt, kFloat, kBoolean, kString } kind;
  char mark;
  bool empty_is_null;
  std::vector<int64_t> values, nulls;
  std::vector<char> bytes;
  std::vector<std::tuple<int64_t, std::string, bool>> misfits;  // Row, cell, and is it too large.

  void add(std::string_view cell, int64_t row) {
    if (kind == kString) {
      if (cell.empty() && empty_is_null) return nulls.push_back(row);
      bytes.insert(bytes.end(), cell.begin(), cell.end());
      return values.push_back(static_cast<int64_t>(bytes.size()));
    }
    if (const Usual usual(cell); usual.is_valid) {
      if (kind == kFloat && mark == '.') return values.push_back(bits_of(usual.value(cell)));
      if (kind == kInt && !usual.decimals) return values.push_back(usual.integer());
    }
    add_any(cell, row);
  }

  void add_any(std::string_view cell, int64_t row) {
    int64_t value;
    if (is_missing(cell = trimmed(cell)))
      return kind == kFloat && is_nan(cell) ? values.push_back(bits_of(NAN)) : nulls.push_back(row);
    const Number number(cell, mark);
    if (kind == kFloat && number.is_valid) return values.push_back(bits_of(number.value(cell)));
    if (kind == kInt && number.is_integral() && number.integer(value))
      return values.push_back(value);
    if (kind == kBoolean && (cell == "1" || spells(cell, "true"))) return bytes.push_back(1);
    if (kind == kBoolean && (cell == "0" || spells(cell, "false"))) return bytes.push_back(0);
    misfits.emplace_back(row, cell.substr(0, 200), kind == kInt && number.is_integral());
    nulls.push_back(row);
  }

  // As formats/text/parsed.py describes it.
  nb::tuple exported(int64_t rows) {
    std::vector<int64_t> places;
    for (int64_t row = 0, next = 0; !nulls.empty() && row < rows; ++row)
      next < static_cast<int64_t>(nulls.size()) && nulls[next] == row ? void(++next)
                                                                      : places.push_back(row);
    const char* const names[] = {"int", "float", "bool", "string"};
    return nb::make_tuple(
        names[kind], nulls.empty() ? nb::none() : to_array(std::move(places)),
        kind == kBoolean ? to_array(std::move(bytes), NPY_BOOL)
                         : to_array(std::move(values), kind == kFloat ? NPY_FLOAT64 : NPY_INT64),
        kind == kString ? to_array(std::move(bytes), NPY_UINT8) : nb::none());
  }
};

// Whole records of one file, its dialect and width, and each column's field in it, or -1.
using Piece = std::tuple<nb::object, Dialect, size_t, std::vector<int64_t>>;
// The name of a type, the decimal mark, and whether empty text is null.
using Type = std::tuple<std::string, uint8_t, bool>;

nb::tuple parse_csv(const std::vector<Piece>& pieces, const std::vector<Type>& types,
                    bool keep_blank, size_t expected_rows) {
  std::vector<Column> columns;
  for (const auto& [name, mark, empty_is_null] : types) {
    const auto kind = name == "int64"     ? Column::kInt
                      : name == "float64" ? Column::kFloat
                      : name == "bool"    ? Column::kBoolean
                                          : Column::kString;
    columns.push_back({kind, static_cast<char>(mark), empty_is_null, {}, {}, {}, {}});
  }
  std::vector<std::string_view> texts;
  for (const auto& [data, dialect, width, fields] : pieces) {
    texts.push_back(bytes_of(data));
    require(fields.size() == columns.size(), "there must be one field for each type");
    for (const int64_t field : fields)
      require(field < static_cast<int64_t>(width), "a field is out of bounds");
  }
  int64_t rows = 0;
  {
    nb::gil_scoped_release unlocked;
    for (Column& column : columns) {
      if (column.kind != Column::kBoolean) column.values.reserve(expected_rows + 1);
      if (column.kind == Column::kString) column.values.push_back(0);
    }
    for (size_t piece = 0; piece < pieces.size(); ++piece) {
      const auto& [data, dialect, width, fields] = pieces[piece];
      for (Reader reader(texts[piece], dialect); reader.next();) {
        if (reader.judge(width, keep_blank) != Reader::Row::kKept) continue;
        for (size_t i = 0; i < columns.size(); ++i)
          fields[i] < 0 ? columns[i].nulls.push_back(rows)
                        : columns[i].add(reader.cells[fields[i]], rows);
        ++rows;
      }
    }
  }
  nb::list values, misfits;
  for (size_t i = 0; i < columns.size(); ++i) {
    for (const auto& [row, cell, is_too_large] : columns[i].misfits)
      misfits.append(nb::make_tuple(i, row, to_str(cell, "ignore"), is_too_large));
    values.append(columns[i].exported(rows));
  }
  return nb::make_tuple(rows, values, misfits);
}

}  // namespace
}  // namespace csv

void bind_csv(nb::module_& module) {
  module.def("whole_csv_records", csv::whole_records);
  module.def("survey_csv", csv::survey_csv);
  module.def("parse_csv", csv::parse_csv);
}

}  // namespace feedline
