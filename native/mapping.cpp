// Maps part of a file as an array. Python's mmap would hold a descriptor for each mapping.
#include <cstring>

#include "arrays.h"

#ifndef _WIN32
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#endif

namespace feedline {

#ifdef _WIN32
void bind_mapping(nb::module_&) {}
#else
namespace {

struct Mapping {
  void* address;
  size_t size;
};

[[noreturn]] void raise_errno() {
  PyErr_SetFromErrno(PyExc_OSError);
  throw nb::python_error();
}

nb::object map_file(int descriptor, int64_t offset, int64_t size, bool shared) {
  struct stat status;
  if (fstat(descriptor, &status) != 0) raise_errno();
  // Touching a page past the end of the file would be a bus error.
  require(offset >= 0 && size > 0 && offset <= status.st_size && size <= status.st_size - offset,
          "the range to map lies outside the file");
  const int64_t lead = offset % sysconf(_SC_PAGESIZE);
  const size_t length = size + lead;
  void* const address = mmap(nullptr, length, PROT_READ | PROT_WRITE,
                             shared ? MAP_SHARED : MAP_PRIVATE | MAP_NORESERVE, descriptor,
                             offset - lead);
  if (address == MAP_FAILED) raise_errno();
  const nb::capsule owner(new Mapping{address, length}, [](void* pointer) noexcept {
    auto* mapping = static_cast<Mapping*>(pointer);
    munmap(mapping->address, mapping->size);
    delete mapping;
  });
  const nb::object bytes = owned(reinterpret_cast<PyObject*>(PyArray_DescrFromType(NPY_UINT8)));
  return view(owner, static_cast<char*>(address) + lead,
              reinterpret_cast<PyArray_Descr*>(bytes.ptr()), {static_cast<npy_intp>(size)});
}

// Swaps the pages of a whole mapping for a private copy, at the same address.
void make_private(nb::handle array) {
  PyArrayObject* const mapped = plain_array(array, "the mapping");
  void* const address = PyArray_DATA(mapped);
  const size_t page = sysconf(_SC_PAGESIZE);
  const size_t size = (PyArray_NBYTES(mapped) + page - 1) / page * page;
  require(size > 0 && PyArray_IS_C_CONTIGUOUS(mapped) &&
              reinterpret_cast<uintptr_t>(address) % page == 0,
          "the array must cover a mapping from its start");
  constexpr int access = PROT_READ | PROT_WRITE, anonymous = MAP_PRIVATE | MAP_ANONYMOUS;
  void* const copy = mmap(nullptr, size, access, anonymous, -1, 0);
  if (copy == MAP_FAILED) raise_errno();
  std::memcpy(copy, address, size);
#ifdef __linux__
  const bool moved = mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, address) != MAP_FAILED;
  if (!moved) munmap(copy, size);
#else
  const bool moved = mmap(address, size, access, anonymous | MAP_FIXED, -1, 0) != MAP_FAILED;
  if (moved) std::memcpy(address, copy, size);
  munmap(copy, size);
#endif
  if (!moved) raise_errno();
}

}  // namespace

void bind_mapping(nb::module_& module) {
  module.def("map_file", map_file);
  module.def("make_private", make_private);
#ifdef __linux__
  module.def("punch_hole", [](int descriptor, int64_t offset, int64_t size) {
    if (fallocate(descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size) != 0) raise_errno();
  });
#endif
  module.def("address", [](nb::handle array) {
    return reinterpret_cast<uintptr_t>(PyArray_DATA(plain_array(array, "the array")));
  });
}
#endif

}  // namespace feedline
