// Whether strided views share an element. Views that merely interleave, such as two channel slices
// of one buffer, do not. In the rare case that is too hard to settle, the answer is yes.
//
// The tensors are not empty, have one dtype, and span less than 2^60 bytes.
#pragma once

#include "faltung/tensor.hpp"

namespace faltung {

/// For tensors of these shapes at these addresses.
bool overlap(const Tensor& a, const void* a_data, const Tensor& b, const void* b_data);

/// Whether two indices name the same element, as they do with a stride of zero.
bool overlaps_itself(const Tensor& tensor);

}  // namespace faltung
