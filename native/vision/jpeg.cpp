#include "jpeg.h"

#include <algorithm>
#include <csetjmp>
#include <cstdio>
#include <cstring>
#include <vector>

// These two need the headers above.
#include <jpeglib.h>
#include <jerror.h>

// Some packages of the library leave this header out. Its own entropy decoder is used then.
#if __has_include(<jpegint.h>)
#include <jpegint.h>
#define FEEDLINE_OWN_HUFFMAN
#endif

#include "huffman.h"
#include "orientation.h"

#define FEEDLINE_QUOTE(text) #text
#define FEEDLINE_TEXT_OF(macro) FEEDLINE_QUOTE(macro)

namespace feedline::vision {
namespace {

// Each scan of a progressive file is a pass over the whole picture. Encoders write about ten.
constexpr int kMostScans = 256;
constexpr int kMetadataMarker = JPEG_APP0 + 1;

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
  std::snprintf(failure->message, sizeof failure->message, "more than the limit of %d scans",
                kMostScans);
  std::longjmp(failure->escape, 1);
}

// A crop may stop before the end of the data, so the end is looked for beforehand.
bool has_end_marker(const uint8_t* scans, size_t size) {
  if (size >= 2 && scans[size - 2] == 0xFF && scans[size - 1] == JPEG_EOI) return true;
  for (size_t i = 1; i < size; ++i)
    if (scans[i - 1] == 0xFF && scans[i] == JPEG_EOI) return true;
  return false;
}

// Inks are stored inverted, as Adobe's programs write them, whether or not a marker says so.
void inks_to_rgb(uint8_t* row, size_t width) {
  for (size_t x = 0; x < width; ++x) {
    const int white = row[4 * x + 3];
    for (int c = 0; c < 3; ++c)
      row[3 * x + c] = static_cast<uint8_t>((row[4 * x + c] * white + 127) / 255);
  }
}

}  // namespace

struct Jpeg::State {
  jpeg_decompress_struct info{};
  Failure failure{};
  jpeg_progress_mgr progress{};
  const uint8_t* data = nullptr;
  size_t size = 0, decoded_by_own_huffman = 0;
  bool own_huffman = false, simd = false, replaced = false;
  HuffmanDecoder huffman;
  Scratch pixels;
  std::vector<JSAMPROW> rows;

  void replace_entropy_decoder(JDIMENSION left, JDIMENSION width, int shrink);
  bool read(Rect wanted, int shrink, bool grey, bool replace, Image& image);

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

Jpeg::Jpeg(bool own_huffman, bool simd) : state_(new State) {
  State& state = *state_;
  state.own_huffman = own_huffman, state.simd = simd;
  state.info.client_data = &state;
  state.info.err = jpeg_std_error(&state.failure);
  state.failure.error_exit = fail;
  state.failure.emit_message = on_message;
  state.progress.progress_monitor = count_scans;
}

Jpeg::~Jpeg() { jpeg_destroy_decompress(&state_->info); }

bool Jpeg::open(const uint8_t* data, size_t size) {
  if (size < 2 || data[0] != 0xFF || data[1] != 0xD8) return false;
  jpeg_decompress_struct& info = state_->info;
  state_->data = data, state_->size = size;
  if (!state_->attempt([&] {
        // A reused decoder would lend the last file's tables to a file that lacks its own.
        jpeg_destroy_decompress(&info);
        jpeg_create_decompress(&info);
        info.progress = &state_->progress;
        jpeg_save_markers(&info, kMetadataMarker, 0xFFFF);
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
  return checked_size(state_->info.image_width, state_->info.image_height);
}

int Jpeg::channels() const { return state_->info.num_components; }

size_t Jpeg::decoded_by_own_huffman() const { return state_->decoded_by_own_huffman; }

int Jpeg::orientation() const {
  for (const auto find : {exif_orientation, xmp_orientation})
    for (auto* marker = state_->info.marker_list; marker; marker = marker->next)
      if (const auto found =
              find({reinterpret_cast<const char*>(marker->data), marker->data_length}))
        return *found >= 1 && *found <= 8 ? static_cast<int>(*found) : 1;
  return 1;
}

// `left` and `width` are the columns that the library has agreed to decode.
void Jpeg::State::replace_entropy_decoder([[maybe_unused]] JDIMENSION left,
                                          [[maybe_unused]] JDIMENSION width,
                                          [[maybe_unused]] int shrink) {
#ifdef FEEDLINE_OWN_HUFFMAN
  const unsigned mcu_width =
      DCTSIZE / shrink * (info.num_components == 1 ? 1 : info.max_h_samp_factor);
  replaced = huffman.start(info, left / mcu_width, (left + width - 1) / mcu_width, simd);
  if (!replaced) return;
  info.entropy->decode_mcu = [](j_decompress_ptr caller, JBLOCKROW* blocks) -> boolean {
    auto* state = static_cast<State*>(caller->client_data);
    if (!state->huffman.decode_mcu(*caller, blocks)) std::longjmp(state->failure.escape, 1);
    return TRUE;
  };
#endif
}

bool Jpeg::State::read(Rect wanted, int shrink, bool grey, bool replace, Image& image) {
  const bool inks = info.jpeg_color_space == JCS_CMYK || info.jpeg_color_space == JCS_YCCK;
  info.out_color_space = grey ? JCS_GRAYSCALE : inks ? JCS_CMYK : JCS_RGB;
  info.scale_num = 1, info.scale_denom = shrink;
  JDIMENSION left = 0, width = 0;
  replaced = false;
  if (!attempt([&] {
        jpeg_start_decompress(&info);
        // Colour is interpolated from the neighbours, which the edge of a crop would lack.
        const int margin = info.max_h_samp_factor > 1 ? 2 * info.max_h_samp_factor : 0;
        left = std::max(wanted.left - margin, 0);
        width = std::min<JDIMENSION>(wanted.right + margin, info.output_width) - left;
        jpeg_crop_scanline(&info, &left, &width);
      }))
    return false;
  if (replace) replace_entropy_decoder(left, width, shrink);

  const size_t stride = size_t{width} * info.output_components;
  const JDIMENSION height = wanted.bottom - wanted.top;
  uint8_t* const first = pixels.reserve(stride * height + kSlack);
  rows.resize(height);
  for (size_t y = 0; y < height; ++y) rows[y] = first + y * stride;
  if (!attempt([&] {
        if (wanted.top) jpeg_skip_scanlines(&info, wanted.top);
        for (JDIMENSION done = 0, got = 1; got && done < height; done += got)
          got = jpeg_read_scanlines(&info, &rows[done], height - done);
      }))
    return false;
  if (static_cast<int>(info.output_scanline) != wanted.bottom)
    throw BadImage("the JPEG is damaged");
  if (inks)
    for (JSAMPROW row : rows) inks_to_rgb(row, width);
  const int channels = grey ? 1 : 3;
  const Size part = wanted.size();
  image = {first + (wanted.left - left) * channels,
           Type::kUint8,
           part.width,
           part.height,
           channels,
           channels,
           static_cast<ptrdiff_t>(stride),
           1};
  return true;
}

Image Jpeg::decode(Rect wanted, int shrink, bool grey) {
  State& state = *state_;
  Image image{};
  if (state.read(wanted, shrink, grey, state.own_huffman, image)) {
    state.decoded_by_own_huffman += state.replaced;
    return image;
  }
  // The library starts again, and either decodes the file or says what is wrong with it.
  if (state.replaced && open(state.data, state.size) &&
      state.read(wanted, shrink, grey, false, image))
    return image;
  state.raise();
}

}  // namespace feedline::vision
