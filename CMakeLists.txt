cmake_minimum_required(VERSION 3.18...3.31)
project(feedline LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)

# NOMINSIZE: nanobind would otherwise build the kernels with -Os.
nanobind_add_module(_native NOMINSIZE
  native/module.cpp
  native/gather.cpp
  native/mapping.cpp
  native/permutation.cpp
  native/stack.cpp)
target_link_libraries(_native PRIVATE Python::NumPy)
if(NOT MSVC)
  target_compile_options(_native PRIVATE -Wall -Wextra)
endif()

install(TARGETS _native LIBRARY DESTINATION feedline)
