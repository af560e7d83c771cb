// The source text of a kernel's wgmma instruction. It names each register of the sums, so its text
// depends on the tile, which a template cannot express.
//
// Both functions define `add_product(sums, a, b)`, with which a warpgroup adds one step of a
// product of 64 rows and so many columns. An operand in shared memory is a WgmmaOperand. A kernel
// may have several.
#pragma once

#include <string>

#include "faltung/tensor.hpp"

namespace faltung::gpu {

/// The lines of a transposed operand run along the rows or the columns, which only 16-bit elements
/// can.
std::string product_in_shared_memory(DType dtype, int columns, bool a_is_transposed,
                                     bool b_is_transposed);

/// Here `a` is four words, as multiply_add takes them.
std::string product_from_registers(DType dtype, int columns);

}  // namespace faltung::gpu
