// For builds without libjpeg-turbo: every file is left to Pillow.
#include "jpeg.h"

namespace feedline::vision {

struct Jpeg::State {};

std::string jpeg_library() { return ""; }
Jpeg::Jpeg() = default;
Jpeg::~Jpeg() = default;
bool Jpeg::open(const uint8_t*, size_t) { return false; }
Size Jpeg::size() const { return {}; }
int Jpeg::orientation() const { return 1; }
Pixels Jpeg::decode(Rect, int) { return {}; }

}  // namespace feedline::vision
