cmake_minimum_required(VERSION 3.18...3.31)
project(feedline LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(Threads REQUIRED)
find_package(nanobind CONFIG REQUIRED)

# NOMINSIZE: nanobind would otherwise build the kernels with -Os.
nanobind_add_module(_native NOMINSIZE
  native/module.cpp
  native/files.cpp
  native/gather.cpp
  native/mapping.cpp
  native/fitting.cpp
  native/mixing.cpp
  native/packing.cpp
  native/parent.cpp
  native/permutation.cpp
  native/stack.cpp
  native/vision/colour.cpp
  native/vision/colour_ops.cpp
  native/vision/filters.cpp
  native/vision/geometry_ops.cpp
  native/vision/op.cpp
  native/vision/pixels.cpp
  native/vision/render.cpp
  native/vision/resize.cpp
  native/vision/runner.cpp
  native/vision/warp.cpp)
target_link_libraries(_native PRIVATE Python::NumPy Threads::Threads)
if(NOT MSVC)
  # Without contraction every processor rounds alike. Without traps, comparisons of floats vectorise.
  target_compile_options(_native PRIVATE -Wall -Wextra -ffp-contract=off -fno-trapping-math)
endif()

option(FEEDLINE_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
if(FEEDLINE_SANITIZE)
  target_compile_options(_native PRIVATE -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_link_options(_native PRIVATE -fsanitize=address,undefined)
endif()

option(FEEDLINE_JPEG "Decode JPEG with libjpeg-turbo, if it is installed" ON)
if(FEEDLINE_JPEG)
  find_package(JPEG)
endif()
if(JPEG_FOUND)
  include(CheckCXXSymbolExists)
  set(CMAKE_REQUIRED_INCLUDES ${JPEG_INCLUDE_DIRS})
  set(CMAKE_REQUIRED_LIBRARIES ${JPEG_LIBRARIES})
  check_cxx_symbol_exists(jpeg_crop_scanline "cstdio;jpeglib.h" JPEG_IS_TURBO)
endif()
if(JPEG_FOUND AND JPEG_IS_TURBO)
  target_sources(_native PRIVATE native/vision/jpeg.cpp native/vision/huffman.cpp)
  target_link_libraries(_native PRIVATE JPEG::JPEG)
  set_target_properties(_native PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
else()
  message(WARNING "Building without libjpeg-turbo: Pillow will decode JPEG, more slowly")
  target_sources(_native PRIVATE native/vision/no_jpeg.cpp)
endif()

install(TARGETS _native LIBRARY DESTINATION feedline)
