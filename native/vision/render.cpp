// Decodes images and applies their recipes, straight into the batch and without the GIL.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include "../arrays.h"
#include "boxes.h"
#include "jpeg.h"
#include "op.h"
#include "runner.h"
#include "simd.h"

namespace feedline {
namespace {

using namespace vision;
using namespace nb::literals;

// The last three axes are height, width and channels.
Image image_of(PyArrayObject* array, Type type) {
  const int first = PyArray_NDIM(array) - 3;
  const npy_intp *shape = PyArray_DIMS(array) + first, *strides = PyArray_STRIDES(array) + first;
  const npy_intp item = PyArray_ITEMSIZE(array);
  require(PyArray_ISALIGNED(array) && PyArray_ISNOTSWAPPED(array) && shape[2] >= 1 &&
              shape[2] <= 1 << 16 && shape[0] >= 1 && shape[1] >= 1 &&
              shape[0] * shape[1] <= kMostPixels,
          "an image must be aligned, and have neither no pixels nor too many");
  return {static_cast<uint8_t*>(PyArray_DATA(array)),
          type,
          static_cast<int>(shape[1]),
          static_cast<int>(shape[0]),
          static_cast<int>(shape[2]),
          strides[1] / item,
          strides[0] / item,
          strides[2] / item};
}

Type type_of(PyArrayObject* array) {
  if (PyArray_TYPE(array) == NPY_FLOAT32) return Type::kFloat;
  for (Type type : {Type::kUint8, Type::kUint16, Type::kUint32, Type::kUint64})
    if (bytes_of(type) == PyArray_ITEMSIZE(array)) return type;
  throw nb::type_error("pixels must have 1, 2, 4 or 8 bytes");
}

// A file's bytes, or pixels, or neither if Python must convert the value first.
struct Picture {
  const uint8_t* data = nullptr;
  size_t bytes = 0;
  std::optional<Image> pixels;

  Picture(nb::handle value, const RunOptions& options) {
    if (PyBytes_Check(value.ptr())) {
      data = reinterpret_cast<const uint8_t*>(PyBytes_AsString(value.ptr())),
      bytes = PyBytes_Size(value.ptr());
      return;
    }
    if (!PyArray_Check(value.ptr())) return;
    PyArrayObject* array = raw(value);
    const int kind = PyArray_TYPE(array), axes = PyArray_NDIM(array);
    if (axes == 1 && kind == NPY_UINT8 && PyArray_IS_C_CONTIGUOUS(array))
      data = static_cast<const uint8_t*>(PyArray_DATA(array)), bytes = PyArray_NBYTES(array);
    if (axes != 3 || !PyArray_SIZE(array) ||
        PyArray_DIM(array, 0) * PyArray_DIM(array, 1) > kMostPixels)
      return;
    const npy_intp channels = PyArray_DIM(array, 2);
    if (options.is_mask    ? PyArray_ISINTEGER(array) || kind == NPY_FLOAT32
        : options.channels ? kind == NPY_UINT8 && (channels == 1 || channels == 3)
                           : kind == NPY_UINT8 || kind == NPY_UINT16 || kind == NPY_FLOAT32)
      pixels = image_of(array, type_of(array));
  }
};

// A recipe with its key, and the key of a row's draws, as `random_words` derives it.
struct KeyedOp {
  Op op;
  uint64_t key;

  void draw(Steps& steps, Size size, int64_t epoch, int64_t position) const {
    steps.restart(size);
    op(steps, Random(word(word(key, epoch), position)));
  }
};

// One of the results that are made of each picture.
struct Output {
  KeyedOp recipe;
  nb::object target;  // an array of all results, or a function that makes one
  nb::object made{};
  std::optional<Image> first;
  npy_intp stride = 0;
  Runner runner;
  Steps steps{};
  Rect wanted{};

  Output(nb::handle triple, const RunOptions& options, const Shape& slots)
      : recipe{make_op(triple[0]), nb::cast<uint64_t>(triple[1])},
        target(triple[2]),
        runner(options) {
    if (!PyArray_Check(target.ptr())) return;
    PyArrayObject* array = writable(target, 4);
    for (npy_intp slot : slots)
      require(slot >= 0 && slot < PyArray_DIM(array, 0), "a slot is outside out");
    first = image_of(array, type_of(array)), stride = PyArray_STRIDE(array, 0);
  }

  static PyArrayObject* writable(nb::handle value, int axes) {
    PyArrayObject* array = plain_array(value, "out");
    require(PyArray_NDIM(array) == axes && PyArray_ISWRITEABLE(array),
            "out must be a writable array of images");
    return array;
  }

  Image place(npy_intp slot, Type type, Size size, int channels) {
    if (first) {
      Image image = *first;
      image.data += slot * stride;
      return image;
    }
    nb::gil_scoped_acquire locked;
    const std::string name = (type == Type::kFloat ? "f" : "u") + std::to_string(bytes_of(type));
    made = target(nb::make_tuple(size.height, size.width, channels), name);
    return image_of(writable(made, 3), type_of(raw(made)));
  }
};

enum class JpegPath { kPillow, kLibrary, kOwnHuffman };

class Renderer {
 public:
  Renderer(std::vector<Output>& outputs, RunOptions options, bool exif, JpegPath path,
           int table_bytes)
      : outputs_(outputs), options_(options), exif_(exif), path_(path), table_bytes_(table_bytes) {}

  // False if the picture must be decoded or converted elsewhere first.
  bool draw(const Picture& picture, int64_t epoch, int64_t position, npy_intp slot) {
    if (!picture.pixels && !open(picture)) return false;
    const Size size = picture.pixels ? picture.pixels->size() : jpeg_->size();
    const int orientation = !picture.pixels && exif_ ? jpeg_->orientation() : 1;
    int shrink = picture.pixels ? 1 : 8;
    for (Output& output : outputs_) {
      output.recipe.draw(output.steps, upright(size, orientation), epoch, position);
      output.runner.begin(output.steps, size, orientation);
      shrink = std::min(shrink, output.runner.shrink());
    }
    Rect all{size.width, size.height, 0, 0};
    for (Output& output : outputs_) {
      const Rect own = output.wanted =
          output.runner.wanted(shrink, picture.pixels ? picture.pixels->type : Type::kUint8);
      all = {std::min(all.left, own.left), std::min(all.top, own.top),
             std::max(all.right, own.right), std::max(all.bottom, own.bottom)};
    }
    const Image source =
        picture.pixels
            ? picture.pixels->cropped(all)
            : jpeg_->decode(all, shrink, options_.channels != 3 && jpeg_->channels() == 1);
    for (Output& output : outputs_) {
      const auto [left, top, right, bottom] = output.wanted;
      const Image part =
          source.cropped({left - all.left, top - all.top, right - all.left, bottom - all.top});
      output.runner.finish(part, [&](Type type, Size result, int channels) {
        const Image out = output.place(slot, type, result, channels);
        const bool has_type = table_bytes_ ? type == Type::kUint8 && channels == 3 &&
                                                 bytes_of(out.type) == table_bytes_
                                           : out.type == type;
        require(has_type && out.size() == result && out.channels == channels,
                "out does not fit the result");
        return out;
      });
    }
    return true;
  }

  size_t decoded_by_own_huffman() const { return jpeg_ ? jpeg_->decoded_by_own_huffman() : 0; }

 private:
  bool open(const Picture& picture) {
    if (path_ == JpegPath::kPillow || !picture.data || options_.is_mask) return false;
    if (!jpeg_) jpeg_.emplace(path_ == JpegPath::kOwnHuffman, options_.simd);
    // Inks are four channels, which only Pillow keeps apart.
    return jpeg_->open(picture.data, picture.bytes) &&
           (options_.channels || jpeg_->channels() != 4);
  }

  std::vector<Output>& outputs_;
  RunOptions options_;
  bool exif_;
  JpegPath path_;
  int table_bytes_;
  std::optional<Jpeg> jpeg_;
};

using Problem = std::pair<size_t, std::string>;

std::pair<std::vector<Problem>, size_t> render(nb::list images, nb::list triples,
                                               nb::handle epochs_array, nb::handle positions_array,
                                               nb::handle slots_array, int channels, bool is_mask,
                                               nb::handle tables, bool exif, int jpeg, bool simd) {
  require((channels == 0 || channels == 1 || channels == 3) && !(is_mask && channels) &&
              jpeg >= 0 && jpeg <= 2,
          "an option is out of range");
  RunOptions options{channels, is_mask, simd && (has_avx2() || has_neon()), nullptr};
  int table_bytes = 0;
  if (!tables.is_none()) {
    PyArrayObject* array = plain_array(tables, "tables");
    require(PyArray_ISCARRAY_RO(array) && PyArray_SIZE(array) == 3 * 256,
            "tables must hold 256 values for each channel");
    options.tables = PyArray_DATA(array), table_bytes = static_cast<int>(PyArray_ITEMSIZE(array));
  }
  const nb::tuple held(images);
  std::vector<Picture> pictures;
  for (nb::handle image : held) pictures.emplace_back(image, options);
  const Shape epochs = Indices(epochs_array, "epochs").copy(),
              positions = Indices(positions_array, "positions").copy();
  const Shape slots = Indices(slots_array, "slots").copy();
  require(epochs.size() == pictures.size() && positions.size() == pictures.size() &&
              slots.size() == pictures.size(),
          "there must be an epoch, a position and a slot for each image");
  std::vector<Output> outputs;
  for (nb::handle triple : triples) outputs.emplace_back(triple, options, slots);
  require(!outputs.empty(), "there must be an output");

  nb::gil_scoped_release unlocked;
  std::vector<Problem> problems;
  Renderer renderer(outputs, options, exif, static_cast<JpegPath>(jpeg), table_bytes);
  for (size_t i = 0; i < pictures.size(); ++i) {
    try {
      if (!renderer.draw(pictures[i], epochs[i], positions[i], slots[i]))
        problems.emplace_back(i, "");
    } catch (const BadImage& error) {
      problems.emplace_back(i, error.what());
    }
  }
  return {problems, renderer.decoded_by_own_huffman()};
}

nb::object move_boxes(nb::handle boxes_array, nb::handle spec, uint64_t key, int64_t epoch,
                      int64_t position, std::pair<int, int> shape) {
  PyArrayObject* array = plain_array(boxes_array, "boxes");
  require(PyArray_TYPE(array) == NPY_FLOAT64 && PyArray_ISCARRAY(array) &&
              PyArray_NDIM(array) == 2 && PyArray_DIM(array, 1) == 4,
          "boxes must be writable float64, of shape (boxes, 4)");
  const Size size = checked_size(shape.second, shape.first);
  const KeyedOp recipe{make_op(spec), key};
  Steps steps;
  recipe.draw(steps, size, epoch, position);
  nb::object kept = owned(PyArray_SimpleNew(1, PyArray_DIMS(array), NPY_BOOL));
  for (npy_intp i = 0; i < PyArray_DIM(array, 0); ++i) {
    double* values = static_cast<double*>(PyArray_DATA(array)) + 4 * i;
    Box box{values[0], values[1], values[2], values[3]};
    static_cast<npy_bool*>(PyArray_DATA(raw(kept)))[i] = follow(box, steps, size);
    std::copy(box.begin(), box.end(), values);
  }
  return kept;
}

std::optional<std::pair<int, int>> jpeg_shape(nb::handle image, bool exif) {
  const Picture picture(image, {});
  Jpeg jpeg(false, false);
  if (!picture.data || !jpeg.open(picture.data, picture.bytes)) return std::nullopt;
  const Size size = upright(jpeg.size(), exif ? jpeg.orientation() : 1);
  return std::pair(size.height, size.width);
}

}  // namespace

void bind_vision(nb::module_& module) {
  module.attr("MOST_PIXELS") = kMostPixels;
  module.def("jpeg_library", jpeg_library);
  module.def("has_avx2", has_avx2);
  module.def("has_neon", has_neon);
  module.def("jpeg_shape", jpeg_shape);
  module.def("move_boxes", move_boxes);
  module.def("render", render, "images"_a, "outputs"_a, "epochs"_a, "positions"_a, "slots"_a,
             "channels"_a, "is_mask"_a, "tables"_a.none(), "exif"_a, "jpeg"_a, "simd"_a);
}

}  // namespace feedline
