// Walks the headers of a tar file: V7, ustar, pax and GNU.
#include "text.h"

namespace feedline {
namespace {

constexpr size_t kBlock = 512;
constexpr int64_t kMostSize = int64_t{1} << 60;

std::string_view until_nul(std::string_view text) { return text.substr(0, text.find('\0')); }

size_t padded(size_t size) { return (size + kBlock - 1) / kBlock * kBlock; }

// The number in this base that is all of `digits`, or -1.
int64_t number_in(std::string_view digits, int base) {
  int64_t value = -1;
  const char* const end = digits.data() + digits.size();
  return std::from_chars(digits.data(), end, value, base).ptr == end && value <= kMostSize ? value
                                                                                           : -1;
}

// A header's number, in octal or in GNU's base 256. It is negative if it is damaged.
int64_t header_number(std::string_view field) {
  if (field[0] == '\x80') {
    int64_t value = 0;
    for (const uint8_t byte : field.substr(1))
      value = value < 0 || value >= kMostSize >> 8 ? -1 : value << 8 | byte;
    return value;
  }
  field = until_nul(field);
  const size_t first = field.find_first_not_of(' ');
  if (first == field.npos) return 0;
  return number_in(field.substr(first, field.find_last_not_of(' ') + 1 - first), 8);
}

bool has_right_checksum(std::string_view header) {
  int sum = 8 * ' ', high = 0;
  for (const std::string_view part : {header.substr(0, 148), header.substr(156)})
    for (const uint8_t byte : part) sum += byte, high += byte >> 7;
  const int64_t stated = header_number(header.substr(148, 8));
  return stated == sum || stated == sum - 256 * high;  // Some writers add up signed bytes.
}

// What extended headers say of the member that follows them.
struct Extended {
  std::optional<std::string_view> name, link;
  int64_t size = -1;
  bool is_sparse = false;

  // Reads records such as "12 path=a.x\n", and says whether they are intact.
  bool add_pax(std::string_view records) {
    while (!records.empty() && records[0] != '\0') {
      const size_t space = records.find(' '), equals = records.find('=');
      const auto length = static_cast<size_t>(number_in(records.substr(0, space), 10));
      if (length > records.size() || space >= equals || equals >= length ||
          records[length - 1] != '\n')
        return false;
      const std::string_view key = records.substr(space + 1, equals - space - 1);
      const std::string_view value = records.substr(equals + 1, length - equals - 2);
      if (key == "GNU.sparse.name" || (key == "path" && !is_sparse)) name = value;
      if (key == "linkpath") link = value;
      if (key == "size" && (size = number_in(value, 10)) < 0) return false;
      is_sparse |= key.substr(0, 11) == "GNU.sparse.";
      records.remove_prefix(length);
    }
    return true;
  }
};

// The members whose headers lie within `data`, which begins with one, at `base` in the archive.
// Each is (offset of its first header, offset of its data, size, type, name, target of its link),
// where the type is "f" for a plain file, "h" for a hard link and "o" for any other. Folders are
// left out. Then come the offset of the next header, and whether what lies there is no header.
nb::tuple tar_members(nb::handle data, size_t base) {
  const std::string_view bytes = bytes_of(data);
  const nb::str plain("f"), hard_link("h"), other("o");
  nb::list members;
  Extended extended;
  size_t first = 0, at = 0;
  const auto result = [&](bool has_ended) {
    return nb::make_tuple(members, base + first, has_ended);
  };
  while (at + kBlock <= bytes.size()) {
    const std::string_view header = bytes.substr(at, kBlock);
    int64_t size = header_number(header.substr(124, 12));
    if (size < 0 || !has_right_checksum(header)) return result(true);
    const char type = header[156];
    at += kBlock;
    if (std::string_view("xXgLK").find(type) != bytes.npos) {
      if (at + size > bytes.size()) break;
      const std::string_view body = bytes.substr(at, size);
      if (type == 'L') extended.name = until_nul(body);
      if (type == 'K') extended.link = until_nul(body);
      if ((type == 'x' || type == 'X') && !extended.add_pax(body)) return result(true);
      at += padded(size);
      continue;
    }
    // The map of an old sparse file may go on in further blocks.
    for (bool goes_on = type == 'S' && header[482]; goes_on; at += kBlock) {
      if (at + kBlock > bytes.size()) return result(false);
      goes_on = bytes[at + 504];
    }
    std::string name(extended.name.value_or(until_nul(header.substr(0, 100))));
    if (const auto prefix = until_nul(header.substr(345, 155));
        !extended.name && !prefix.empty() && type != 'S')
      name = std::string(prefix) + '/' + name;
    const bool is_folder = type == '5' || (type == '\0' && !name.empty() && name.back() == '/');
    const bool has_data = !is_folder && (type < '1' || type > '6');
    const bool is_plain = (type == '0' || type == '\0' || type == '7') && !extended.is_sparse;
    size = !has_data ? 0 : extended.size < 0 ? size : extended.size;
    if (!is_folder) {
      const std::string_view link = extended.link.value_or(until_nul(header.substr(157, 100)));
      members.append(nb::make_tuple(base + first, base + at, size,
                                    is_plain      ? plain
                                    : type == '1' ? hard_link
                                                  : other,
                                    to_str(name, "backslashreplace"),
                                    to_str(link, "backslashreplace")));
    }
    first = at += padded(size);
    extended = {};
  }
  return result(false);
}

}  // namespace

void bind_tar(nb::module_& module) { module.def("tar_members", tar_members); }

}  // namespace feedline
