cmake_minimum_required(VERSION 3.26...3.31)
project(feedline LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy
  ${SKBUILD_SABI_COMPONENT})
find_package(Threads REQUIRED)
find_package(nanobind CONFIG REQUIRED)

# nanobind uses stderr without including it, and on the stable ABI Python.h no longer does that.
add_compile_options($<IF:$<BOOL:${MSVC}>,/FIcstdio,-includecstdio>)

# NOMINSIZE: nanobind would otherwise build the kernels with -Os.
# STABLE_ABI: from Python 3.12 on, one build serves every later version.
nanobind_add_module(_native NOMINSIZE STABLE_ABI
  native/module.cpp
  native/blocks.cpp
  native/columns.cpp
  native/documents.cpp
  native/files.cpp
  native/formats/csv.cpp
  native/formats/json.cpp
  native/formats/lines.cpp
  native/formats/tar.cpp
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
if(MSVC)
  # By default MSVC reads lambdas and templates by rules older than the standard's.
  target_compile_options(_native PRIVATE /permissive- /Zc:lambda /utf-8)
  target_compile_definitions(_native PRIVATE _CRT_NONSTDC_NO_WARNINGS _CRT_SECURE_NO_WARNINGS)
else()
  # Without contraction every processor rounds alike. Without traps, comparisons of floats vectorise.
  target_compile_options(_native PRIVATE -Wall -Wextra -ffp-contract=off -fno-trapping-math)
endif()

option(FEEDLINE_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
if(FEEDLINE_SANITIZE)
  target_compile_options(_native PRIVATE -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_link_options(_native PRIVATE -fsanitize=address,undefined)
endif()

include(cmake/jpeg.cmake)

install(TARGETS _native LIBRARY DESTINATION feedline)
