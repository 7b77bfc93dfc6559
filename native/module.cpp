#define FEEDLINE_IMPORTS_NUMPY
#include "arrays.h"

namespace feedline {
void bind_blocks(nb::module_&);
void bind_columns(nb::module_&);
void bind_documents(nb::module_&);
void bind_files(nb::module_&);
void bind_csv(nb::module_&);
void bind_json(nb::module_&);
void bind_lines(nb::module_&);
void bind_tar(nb::module_&);
void bind_gather(nb::module_&);
void bind_mapping(nb::module_&);
void bind_fitting(nb::module_&);
void bind_mixing(nb::module_&);
void bind_packing(nb::module_&);
void bind_parent(nb::module_&);
void bind_permutation(nb::module_&);
void bind_stack(nb::module_&);
void bind_vision(nb::module_&);
}  // namespace feedline

NB_MODULE(_native, module) {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  feedline::bind_blocks(module);
  feedline::bind_columns(module);
  feedline::bind_documents(module);
  feedline::bind_files(module);
  feedline::bind_csv(module);
  feedline::bind_json(module);
  feedline::bind_lines(module);
  feedline::bind_tar(module);
  feedline::bind_gather(module);
  feedline::bind_mapping(module);
  feedline::bind_fitting(module);
  feedline::bind_mixing(module);
  feedline::bind_packing(module);
  feedline::bind_parent(module);
  feedline::bind_permutation(module);
  feedline::bind_stack(module);
  feedline::bind_vision(module);
}
