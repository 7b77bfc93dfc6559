// Finds a picture's orientation in a JPEG's APP1 segments, as Pillow does.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

namespace feedline::vision {

// From the first directory of an EXIF segment.
inline std::optional<size_t> exif_orientation(std::string_view segment) {
  if (segment.size() <= 6 || segment.substr(0, 5) != std::string_view("Exif\0", 5)) return {};
  const std::string_view tiff = segment.substr(6);
  const auto number = [&](size_t at, size_t bytes) {
    size_t value = 0;
    for (size_t i = 0; at + bytes <= tiff.size() && i < bytes; ++i)
      value =
          value << 8 | static_cast<unsigned char>(tiff[at + (tiff[0] == 'M' ? i : bytes - 1 - i)]);
    return value;
  };
  const size_t directory = number(4, 4);
  for (size_t entry = 0, count = number(directory, 2); entry < count; ++entry) {
    const size_t at = directory + 2 + 12 * entry;
    if (number(at, 2) == 0x0112) return number(at + 8, number(at + 2, 2) == 4 ? 4 : 2);
  }
  return {};
}

// XMP gives it as an attribute or as an element.
inline std::optional<size_t> xmp_orientation(std::string_view segment) {
  if (segment.rfind("http://ns.adobe.com/xap/1.0/", 0) != 0) return {};
  for (const std::string_view name : {"tiff:Orientation=\"", "tiff:Orientation>"})
    if (const size_t at = segment.find(name);
        at != segment.npos && at + name.size() < segment.size())
      return static_cast<size_t>(segment[at + name.size()] - '0');
  return {};
}

}  // namespace feedline::vision
