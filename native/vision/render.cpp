// Decodes, crops, resizes and normalises images straight into their batch, without the GIL.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "../arrays.h"
#include "jpeg.h"
#include "resize.h"

namespace feedline {
namespace {

using namespace vision;
using namespace nb::literals;

// The decoder's own shrinking is coarser than the filter, which is left at least this much.
constexpr double kLeftToFilter = 1.5;

// A file's bytes, or RGB pixels if it has a size.
struct Picture {
  const uint8_t* data;
  size_t bytes;
  std::optional<Size> size;

  explicit Picture(nb::handle value) {
    PyArrayObject* array = plain_array(value, "an image");
    const npy_intp* shape = PyArray_DIMS(array);
    const bool is_decoded = PyArray_NDIM(array) == 3 && shape[2] == 3;
    require(PyArray_TYPE(array) == NPY_UINT8 && PyArray_IS_C_CONTIGUOUS(array) &&
                (is_decoded || PyArray_NDIM(array) == 1),
            "an image must be contiguous uint8, either flat or of shape (height, width, 3)");
    data = static_cast<const uint8_t*>(PyArray_DATA(array));
    bytes = PyArray_NBYTES(array);
    if (!is_decoded) return;
    require(bytes > 0 && bytes / 3 <= kMostPixels, "an image has no pixels, or too many");
    size = Size{static_cast<int>(shape[1]), static_cast<int>(shape[0])};
  }
};

Size checked_size(const Jpeg& jpeg) {
  const Size size = jpeg.size();
  if (int64_t{size.width} * size.height > kMostPixels)
    throw BadImage("the image has " + std::to_string(size.width) + " x " +
                   std::to_string(size.height) + " pixels, and the limit is " +
                   std::to_string(kMostPixels));
  return size;
}

class Renderer {
 public:
  Renderer(const Recipe& recipe, bool native_jpeg, bool simd)
      : recipe_(recipe), native_jpeg_(native_jpeg), resizer_(simd) {}

  // False if the picture must be decoded elsewhere first.
  bool draw(const Picture& picture, const uint64_t* words, Canvas canvas) {
    if (picture.size) {
      resizer_.plan(choose_view(recipe_, *picture.size, 1, words), recipe_.out, 1);
      resizer_.run({picture.data, ptrdiff_t{3} * picture.size->width, 0, 0}, canvas);
      return true;
    }
    if (!native_jpeg_ || !jpeg_.open(picture.data, picture.bytes)) return false;
    const int orientation = recipe_.exif ? jpeg_.orientation() : 1;
    const View view = choose_view(recipe_, checked_size(jpeg_), orientation, words);
    const Size out = upright(recipe_.out, orientation);
    if (view.transposed) std::swap(canvas.x_stride, canvas.y_stride);
    const double step = std::min((view.x.to - view.x.from) / out.width,
                                 (view.y.to - view.y.from) / out.height);
    int shrink = 1;
    while (shrink < 8 && step >= 2 * shrink * kLeftToFilter) shrink *= 2;
    resizer_.run(jpeg_.decode(resizer_.plan(view, out, shrink), shrink), canvas);
    return true;
  }

 private:
  const Recipe& recipe_;
  bool native_jpeg_;
  Jpeg jpeg_;
  Resizer resizer_;
};

Canvas canvas_of(PyArrayObject* out, nb::handle tables) {
  const npy_intp item = PyArray_ITEMSIZE(out), *strides = PyArray_STRIDES(out);
  require(PyArray_NDIM(out) == 4 && PyArray_DIM(out, 3) == 3 && PyArray_ISBEHAVED(out) &&
              PyArray_SIZE(out) > 0 && PyArray_DIM(out, 1) * PyArray_DIM(out, 2) <= kMostPixels,
          "out must be writable, of shape (images, height, width, 3)");
  const char* values = nullptr;
  if (!tables.is_none()) {
    PyArrayObject* array = plain_array(tables, "tables");
    require(PyArray_ISCARRAY_RO(array) && PyArray_SIZE(array) == 3 * 256 &&
                same_dtype(PyArray_DESCR(array), PyArray_DESCR(out)),
            "tables must hold 256 values of out's dtype for each channel");
    values = PyArray_BYTES(array);
  }
  require(item == 1 || (values && (item == 2 || item == 4 || item == 8)), "out needs tables");
  return {PyArray_BYTES(out), strides[2] / item,      strides[1] / item,
          strides[3] / item,  static_cast<int>(item), values};
}

using Range = std::pair<double, double>;
using Problem = std::pair<size_t, std::string>;

std::vector<Problem> render(nb::list images, nb::handle words_array, nb::handle out_array,
                            nb::handle slots_array, nb::handle tables, int crop, bool flip, bool exif, int resize,
                            Range scale, Range ratio, bool native_jpeg, bool simd) {
  const nb::tuple held(images);
  std::vector<Picture> pictures;
  for (nb::handle image : held) pictures.emplace_back(image);
  const auto count = static_cast<npy_intp>(pictures.size());
  PyArrayObject *out = plain_array(out_array, "out"), *words = plain_array(words_array, "words");
  const Canvas first = canvas_of(out, tables);
  const Shape slots = Indices(slots_array, "slots").copy();
  require(slots.size() == pictures.size(), "there must be a slot for each image");
  for (npy_intp slot : slots) require(slot >= 0 && slot < PyArray_DIM(out, 0), "a slot is outside out");
  require(PyArray_ISCARRAY_RO(words) && PyArray_ITEMSIZE(words) == 8 &&
              PyArray_SIZE(words) == count * kRandomWords,
          "there must be RANDOM_WORDS words for each image");
  require(crop >= 0 && crop <= 2 && resize >= 0 && scale.first > 0 && scale.second > 0 &&
              ratio.first > 0 && ratio.second > 0,
          "the crop's options are out of range");
  const Size size{static_cast<int>(PyArray_DIM(out, 2)), static_cast<int>(PyArray_DIM(out, 1))};
  const Recipe recipe{size,        static_cast<Crop>(crop), flip,        exif,        resize,
                      scale.first, scale.second,            ratio.first, ratio.second};
  const auto* random = static_cast<const uint64_t*>(PyArray_DATA(words));
  const npy_intp image_stride = PyArray_STRIDE(out, 0);

  nb::gil_scoped_release unlocked;
  std::vector<Problem> problems;
  Renderer renderer(recipe, native_jpeg, simd);
  for (npy_intp i = 0; i < count; ++i) {
    Canvas canvas = first;
    canvas.data += slots[i] * image_stride;
    try {
      if (!renderer.draw(pictures[i], random + i * kRandomWords, canvas)) problems.emplace_back(i, "");
    } catch (const BadImage& error) {
      problems.emplace_back(i, error.what());
    }
  }
  return problems;
}

std::optional<std::pair<int, int>> jpeg_shape(nb::handle image, bool exif) {
  const Picture picture(image);
  try {
    Jpeg jpeg;
    if (!jpeg.open(picture.data, picture.bytes)) return std::nullopt;
    const Size size = upright(checked_size(jpeg), exif ? jpeg.orientation() : 1);
    return std::pair(size.height, size.width);
  } catch (const BadImage& error) {
    throw nb::value_error(error.what());
  }
}

}  // namespace

void bind_vision(nb::module_& module) {
  module.attr("RANDOM_WORDS") = kRandomWords;
  module.attr("MOST_PIXELS") = kMostPixels;
  module.def("jpeg_library", jpeg_library);
  module.def("has_avx2", has_avx2);
  module.def("jpeg_shape", jpeg_shape);
  module.def("render", render, "images"_a, "words"_a, "out"_a, "slots"_a, "tables"_a.none(), "crop"_a, "flip"_a,
             "exif"_a, "resize"_a, "scale"_a, "ratio"_a, "native_jpeg"_a, "simd"_a);
}

}  // namespace feedline
