// Joins documents into one string for a tokenizer, and leaves out those that it must not see.
#include "formats/text.h"

namespace feedline {
namespace {

constexpr size_t kCodePoints = 0x110000;
constexpr char kSeparator = '\xFF';  // UTF-8 has no such byte.

// Whether the text is UTF-8, and `allowed` marks each of its characters beyond ASCII.
bool is_allowed(std::string_view text, std::string_view allowed) {
  const char *p = text.data(), *const end = p + text.size();
  while (p < end) {
    if (end - p >= 8 && !(word_at(p) & kHighBits)) {
      p += 8;
    } else if (!(*p & 0x80)) {
      ++p;
    } else {
      const int length = wide_character(p, end);
      size_t code = *p & (0x7F >> length);
      for (int i = 1; i < length; ++i) code = code << 6 | (p[i] & 0x3F);
      if (!length || code >= kCodePoints || !allowed[code]) return false;
      p += length;
    }
  }
  return true;
}

nb::tuple join_documents(nb::handle data, nb::handle starts, nb::handle lengths,
                         nb::handle allowed_array) {
  const std::vector<std::string_view> documents = ranges_of(data, starts, lengths);
  const std::string_view allowed = bytes_of(allowed_array);
  require(allowed.size() == kCodePoints, "allowed must have a byte for each code point");
  npy_intp size = 0;
  for (const std::string_view document : documents) size = plus(size, document.size() + 1);
  const nb::object joined = owned(PyBytes_FromStringAndSize(nullptr, size));
  char* out = PyBytes_AsString(joined.ptr());
  std::vector<int64_t> kept;
  {
    const WithoutGil unlocked(size);
    char* const end = out + size;
    for (size_t row = 0; row < documents.size(); ++row) {
      if (documents[row].empty() || !is_allowed(documents[row], allowed)) continue;
      kept.push_back(row);
      out = std::copy(documents[row].begin(), documents[row].end(), out);
      *out++ = kSeparator;
    }
    std::fill(out, end, kSeparator);
  }
  return nb::make_tuple(joined, to_array(std::move(kept)));
}

}  // namespace

void bind_documents(nb::module_& module) { module.def("join_documents", join_documents); }

}  // namespace feedline
