// Finds the lines of a text, and the bytes that are not UTF-8.
#include "text.h"

namespace feedline {
namespace {

// The starts and lengths of the lines, and for each blank line left out, the lines kept before it.
nb::tuple find_lines(nb::handle data, bool keep_blank) {
  const std::string_view text = bytes_of(data);
  std::vector<int64_t> starts, lengths, blanks;
  {
    nb::gil_scoped_release unlocked;
    for (size_t start = 0, end; start < text.size(); start = end + 1) {
      end = std::min(text.find('\n', start), text.size());
      std::string_view line = text.substr(start, end - start);
      while (!line.empty() && line.back() == '\r') line.remove_suffix(1);
      // Concatenated files keep their byte-order marks.
      if (line.substr(0, 3) == "\xef\xbb\xbf") line.remove_prefix(3);
      const auto is_space = [](char c) {
        return c == ' ' || (c >= '\t' && c <= '\r') || c == 0x1A;
      };
      if (keep_blank || !std::all_of(line.begin(), line.end(), is_space)) {
        starts.push_back(line.data() - text.data());
        lengths.push_back(static_cast<int64_t>(line.size()));
      } else {
        blanks.push_back(static_cast<int64_t>(starts.size()));
      }
    }
  }
  return nb::make_tuple(to_array(std::move(starts)), to_array(std::move(lengths)),
                        to_array(std::move(blanks)));
}

// For each range that is not UTF-8, its number and the offset in it of the first bad byte.
nb::list find_bad_utf8(nb::handle data, nb::handle starts, nb::handle lengths) {
  const std::vector<std::string_view> ranges = ranges_of(data, starts, lengths);
  std::vector<std::pair<size_t, size_t>> found;
  {
    const WithoutGil unlocked(static_cast<npy_intp>(bytes_of(data).size()));
    for (size_t row = 0; row < ranges.size(); ++row) {
      const char *p = ranges[row].data(), *const end = p + ranges[row].size();
      for (int step = 1; p < end && step; p += step) {
        while (end - p > 16 && !((word_at(p) | word_at(p + 8)) & kHighBits)) p += 16;
        while (end - p > 1 && !(*p & 0x80)) ++p;
        step = *p & 0x80 ? wide_character(p, end) : 1;
      }
      if (p < end) found.emplace_back(row, p - ranges[row].data());
    }
  }
  nb::list result;
  for (const auto& [row, offset] : found) result.append(nb::make_tuple(row, offset));
  return result;
}

}  // namespace

void bind_lines(nb::module_& module) {
  module.def("find_lines", find_lines);
  module.def("find_bad_utf8", find_bad_utf8);
}

}  // namespace feedline
