#include "jpeg.h"

#include <algorithm>
#include <csetjmp>
#include <cstdio>
#include <cstring>
#include <vector>

// These two need the headers above.
#include <jpeglib.h>
#include <jerror.h>

#define FEEDLINE_QUOTE(text) #text
#define FEEDLINE_TEXT_OF(macro) FEEDLINE_QUOTE(macro)

namespace feedline::vision {
namespace {

// Each scan of a progressive file is a pass over the whole picture. Encoders write about ten.
constexpr int kMostScans = 256;
constexpr int kExifMarker = JPEG_APP0 + 1;

struct Failure : jpeg_error_mgr {
  std::jmp_buf escape;
  char message[JMSG_LENGTH_MAX];
};

[[noreturn]] void fail(j_common_ptr info) {
  auto* failure = static_cast<Failure*>(info->err);
  failure->format_message(info, failure->message);
  std::longjmp(failure->escape, 1);
}

// After these warnings the library would make up pixels.
void on_message(j_common_ptr info, int level) {
  const int code = info->err->msg_code;
  if (level < 0 && code != JWRN_EXTRANEOUS_DATA && code != JWRN_JFIF_MAJOR &&
      code != JWRN_ADOBE_XFORM && code != JWRN_NOT_SEQUENTIAL && code != JWRN_BOGUS_PROGRESSION)
    fail(info);
}

void count_scans(j_common_ptr info) {
  if (reinterpret_cast<j_decompress_ptr>(info)->input_scan_number <= kMostScans) return;
  auto* failure = static_cast<Failure*>(info->err);
  std::snprintf(failure->message, sizeof failure->message, "more than the limit of %d scans", kMostScans);
  std::longjmp(failure->escape, 1);
}

// A crop may stop before the end of the data, so the end is looked for beforehand.
bool has_end_marker(const uint8_t* scans, size_t size) {
  if (size >= 2 && scans[size - 2] == 0xFF && scans[size - 1] == JPEG_EOI) return true;
  for (size_t i = 1; i < size; ++i)
    if (scans[i - 1] == 0xFF && scans[i] == JPEG_EOI) return true;
  return false;
}

// From the first directory of a TIFF header; 0 if it has none.
int orientation_in(const uint8_t* tiff, size_t size) {
  const auto number = [&](size_t at, size_t bytes) {
    size_t value = 0;
    for (size_t i = 0; at + bytes <= size && i < bytes; ++i)
      value = value << 8 | tiff[at + (tiff[0] == 'M' ? i : bytes - 1 - i)];
    return value;
  };
  const size_t directory = number(4, 4);
  for (size_t entry = 0, count = number(directory, 2); entry < count; ++entry) {
    const size_t at = directory + 2 + 12 * entry;
    if (number(at, 2) != 0x0112) continue;
    const size_t value = number(at + 8, number(at + 2, 2) == 4 ? 4 : 2);
    return value <= 8 ? static_cast<int>(value) : 0;
  }
  return 0;
}

void inks_to_rgb(uint8_t* row, size_t width, bool inverted) {
  const int flip = inverted ? 0 : 255;
  for (size_t x = 0; x < width; ++x) {
    const int white = row[4 * x + 3] ^ flip;
    for (int c = 0; c < 3; ++c)
      row[3 * x + c] = static_cast<uint8_t>(((row[4 * x + c] ^ flip) * white + 127) / 255);
  }
}

}  // namespace

struct Jpeg::State {
  jpeg_decompress_struct info{};
  Failure failure{};
  jpeg_progress_mgr progress{};
  Scratch pixels;
  std::vector<JSAMPROW> rows;

  // The library fails by jumping out of `calls`, which must therefore own nothing.
  template <typename Calls>
  bool attempt(Calls calls) {
    if (setjmp(failure.escape)) return false;
    calls();
    return true;
  }

  [[noreturn]] void raise() const {
    throw BadImage(failure.msg_code == JWRN_JPEG_EOF
                       ? "the JPEG is truncated"
                       : std::string("the JPEG is damaged: ") + failure.message);
  }
};

std::string jpeg_library() { return "libjpeg-turbo " FEEDLINE_TEXT_OF(LIBJPEG_TURBO_VERSION); }

Jpeg::Jpeg() : state_(new State) {
  State& state = *state_;
  state.info.err = jpeg_std_error(&state.failure);
  state.failure.error_exit = fail;
  state.failure.emit_message = on_message;
  state.progress.progress_monitor = count_scans;
}

Jpeg::~Jpeg() { jpeg_destroy_decompress(&state_->info); }

bool Jpeg::open(const uint8_t* data, size_t size) {
  if (size < 2 || data[0] != 0xFF || data[1] != 0xD8) return false;
  jpeg_decompress_struct& info = state_->info;
  if (!state_->attempt([&] {
        // A reused decoder would lend the last file's tables to a file that lacks its own.
        jpeg_destroy_decompress(&info);
        jpeg_create_decompress(&info);
        info.progress = &state_->progress;
        jpeg_save_markers(&info, kExifMarker, 0xFFFF);
        jpeg_mem_src(&info, data, static_cast<unsigned long>(size));
        jpeg_read_header(&info, TRUE);
      })) {
    const int code = state_->failure.msg_code;
    if (code == JERR_SOF_UNSUPPORTED || code == JERR_BAD_PRECISION) return false;
    state_->raise();
  }
  if (!has_end_marker(info.src->next_input_byte, info.src->bytes_in_buffer))
    throw BadImage("the JPEG is truncated");
  return true;
}

Size Jpeg::size() const {
  return {static_cast<int>(state_->info.image_width), static_cast<int>(state_->info.image_height)};
}

int Jpeg::orientation() const {
  for (auto* marker = state_->info.marker_list; marker; marker = marker->next)
    if (marker->data_length > 6 && std::memcmp(marker->data, "Exif\0", 6) == 0)
      return std::max(1, orientation_in(marker->data + 6, marker->data_length - 6));
  return 1;
}

Pixels Jpeg::decode(Rect wanted, int shrink) {
  State& state = *state_;
  jpeg_decompress_struct& info = state.info;
  const bool inks = info.jpeg_color_space == JCS_CMYK || info.jpeg_color_space == JCS_YCCK;
  info.out_color_space = inks ? JCS_CMYK : JCS_RGB;
  info.scale_num = 1, info.scale_denom = shrink;
  JDIMENSION left = 0, width = 0;
  if (!state.attempt([&] {
        jpeg_start_decompress(&info);
        // Colour is interpolated from the neighbours, which the edge of a crop would lack.
        const int margin = info.max_h_samp_factor > 1 ? 2 * info.max_h_samp_factor : 0;
        left = std::max(wanted.left - margin, 0);
        width = std::min<JDIMENSION>(wanted.right + margin, info.output_width) - left;
        jpeg_crop_scanline(&info, &left, &width);
      }))
    state.raise();

  const size_t stride = size_t{width} * info.output_components;
  const JDIMENSION height = wanted.bottom - wanted.top;
  uint8_t* const pixels = state.pixels.reserve(stride * height + 64);
  state.rows.resize(height);
  for (size_t y = 0; y < height; ++y) state.rows[y] = pixels + y * stride;
  if (!state.attempt([&] {
        if (wanted.top) jpeg_skip_scanlines(&info, wanted.top);
        for (JDIMENSION done = 0, got = 1; got && done < height; done += got)
          got = jpeg_read_scanlines(&info, &state.rows[done], height - done);
      }))
    state.raise();
  if (static_cast<int>(info.output_scanline) != wanted.bottom) throw BadImage("the JPEG is damaged");
  if (inks)
    for (JSAMPROW row : state.rows) inks_to_rgb(row, width, info.saw_Adobe_marker);
  return {pixels, static_cast<ptrdiff_t>(stride), static_cast<int>(left), wanted.top};
}

}  // namespace feedline::vision
