// Reads ranges of many files without the GIL. Mapping them instead would count every page read
// as the process's memory, and turn a file that shrinks into a bus error.
#include <fcntl.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <numeric>

#include "arrays.h"

#ifdef _WIN32
#include <io.h>

#include <filesystem>
#else
#include <unistd.h>
#endif

namespace feedline {
namespace {

// Beside errno's values, which are positive.
constexpr int64_t kChanged = -1;
constexpr int64_t kSecond = 1000000000;

// Windows needs other calls for paths beyond ASCII, and for sizes beyond 2 GB.
#ifdef _WIN32
using Status = struct _stat64;
int open_file(const std::string& path) {
  return _wopen(std::filesystem::u8path(path).c_str(), _O_RDONLY | _O_BINARY);
}
int status_of(int descriptor, Status* status) { return _fstat64(descriptor, status); }
int status_of(const std::string& path, Status* status) {
  return _wstat64(std::filesystem::u8path(path).c_str(), status);
}
// This status has whole seconds only.
bool has_time(const Status& status, int64_t time) { return status.st_mtime == time / kSecond; }
#else
using Status = struct stat;
int open_file(const std::string& path) {
  return open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
}
int status_of(int descriptor, Status* status) { return fstat(descriptor, status); }
int status_of(const std::string& path, Status* status) { return stat(path.c_str(), status); }
bool has_time(const Status& status, int64_t time) {
#ifdef __APPLE__
  const timespec& modified = status.st_mtimespec;
#else
  const timespec& modified = status.st_mtim;
#endif
  // Unsigned, so that a date far in the future cannot overflow.
  return static_cast<uint64_t>(modified.tv_sec) * kSecond + modified.tv_nsec ==
         static_cast<uint64_t>(time);
}
#endif

class File {
 public:
  explicit File(const std::string& path)
      : descriptor_(open_file(path)), error_(descriptor_ < 0 ? errno : 0) {}
  File(const File&) = delete;
  ~File() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  int64_t read(char* out, int64_t offset, int64_t size) const {
    if (error_) return error_;
    while (size > 0) {
      const auto wanted = static_cast<unsigned>(std::min<int64_t>(size, 1 << 30));
#ifdef _WIN32
      _lseeki64(descriptor_, offset, SEEK_SET);
      const int64_t got = _read(descriptor_, out, wanted);
#else
      const int64_t got = pread(descriptor_, out, wanted, offset);
#endif
      if (got < 0 && errno == EINTR) continue;
      if (got <= 0) return got < 0 ? errno : kChanged;
      out += got, offset += got, size -= got;
    }
    return 0;
  }

  // 0 if the file has this size and, unless `time` is null, this time of modification.
  int64_t compare(int64_t size, const npy_intp* time) const {
    if (error_) return error_;
    Status status;
    if (status_of(descriptor_, &status) != 0) return errno;
    return status.st_size == size && (!time || has_time(status, *time)) ? 0 : kChanged;
  }

 private:
  int descriptor_;
  int64_t error_;
};

std::vector<std::string> as_paths(const std::vector<nb::bytes>& encoded) {
  std::vector<std::string> paths;
  for (const nb::bytes& path : encoded) paths.emplace_back(path.c_str(), path.size());
  return paths;
}

nb::object file_sizes(const std::vector<nb::bytes>& encoded) {
  const std::vector<std::string> paths = as_paths(encoded);
  const Integers sizes(paths.size());
  {
    nb::gil_scoped_release unlocked;
    Status status;
    for (size_t i = 0; i < paths.size(); ++i)
      sizes.data[i] = status_of(paths[i], &status) == 0 ? status.st_size : -errno;
  }
  return sizes.array;
}

nb::tuple read_ranges(const std::vector<nb::bytes>& encoded, nb::handle sizes_array,
                      nb::handle which_array, nb::handle starts_array, nb::handle lengths_array,
                      nb::handle times_array) {
  const std::vector<std::string> paths = as_paths(encoded);
  const Shape sizes = Indices(sizes_array, "sizes").copy();
  const Shape which = Indices(which_array, "which").copy();
  const Shape starts = Indices(starts_array, "starts").copy();
  const Shape lengths = Indices(lengths_array, "lengths").copy();
  const bool has_times = !times_array.is_none();
  const Shape times = has_times ? Indices(times_array, "times").copy() : Shape();
  const size_t count = which.size();
  require(!has_times || times.size() == paths.size(), "there must be one time for each path");
  require(sizes.size() == paths.size(), "there must be one size for each path");
  require(starts.size() == count && lengths.size() == count,
          "which, starts and lengths must be equally long");
  Shape places(count + 1, 0);
  for (size_t i = 0; i < count; ++i) {
    require(static_cast<size_t>(which[i]) < paths.size(), "which names no path");
    require(starts[i] >= 0 && lengths[i] >= 0, "a range must not be negative");
    plus(starts[i], lengths[i]);
    places[i + 1] = plus(places[i], lengths[i]);
  }
  const nb::object bytes = owned(PyArray_SimpleNew(1, &places.back(), NPY_UINT8));
  char* const out = PyArray_BYTES(raw(bytes));
  const Integers errors(count);
  {
    nb::gil_scoped_release unlocked;
    std::vector<size_t> by_file(count);
    std::iota(by_file.begin(), by_file.end(), 0);
    std::stable_sort(by_file.begin(), by_file.end(),
                     [&](size_t a, size_t b) { return which[a] < which[b]; });
    for (size_t first = 0, last; first < count; first = last) {
      const npy_intp number = which[by_file[first]];
      const File file(paths[number]);
      const size_t begin = first;
      while (true) {
        // Ranges that follow each other in both the file and the output take one call.
        const size_t row = by_file[first];
        for (last = first + 1; last < count; ++last) {
          const size_t next = by_file[last];
          if (which[next] != number || next != by_file[last - 1] + 1 ||
              starts[next] - starts[row] != places[next] - places[row])
            break;
        }
        const npy_intp size = places[by_file[last - 1] + 1] - places[row];
        const int64_t error = file.read(out + places[row], starts[row], size);
        if (error) std::fill_n(out + places[row], size, 0);
        std::fill_n(errors.data + row, last - first, error);
        if (last == count || which[by_file[last]] != number) break;
        first = last;
      }
      // Compared after the reads, so that a write during them is noticed too.
      if (const int64_t error = file.compare(sizes[number], has_times ? &times[number] : nullptr))
        for (size_t i = begin; i < last; ++i) errors.data[by_file[i]] = error;
    }
  }
  return nb::make_tuple(bytes, errors.array);
}

}  // namespace

void bind_files(nb::module_& module) {
  module.def("file_sizes", file_sizes);
  module.def("read_ranges", read_ranges, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg("times") = nb::none());
}

}  // namespace feedline
