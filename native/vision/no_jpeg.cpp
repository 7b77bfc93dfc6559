// For builds without libjpeg-turbo: every file is left to Pillow.
#include "jpeg.h"

namespace feedline::vision {

struct Jpeg::State {};

std::string jpeg_library() { return ""; }
Jpeg::Jpeg(bool, bool) {}
Jpeg::~Jpeg() = default;
bool Jpeg::open(const uint8_t*, size_t) { return false; }
Size Jpeg::size() const { return {}; }
int Jpeg::channels() const { return 0; }
int Jpeg::orientation() const { return 1; }
Image Jpeg::decode(Rect, int, bool) { return {}; }
size_t Jpeg::decoded_by_own_huffman() const { return 0; }

}  // namespace feedline::vision
