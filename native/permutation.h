// The keyed permutation, for kernels that build an order out of it.
#pragma once

#include "arrays.h"

namespace feedline {

// Replaces each value, which must be below `size`, by the entry at that position. Needs no GIL.
void permute_in_place(uint64_t key, int64_t size, int64_t* values, npy_intp count);

}  // namespace feedline
