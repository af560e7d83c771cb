#pragma once

#include "faltung/context.hpp"

namespace faltung {

/// On hardware that the tests have not run on, holds a small decoding step against the CPU's.
/// Throws UnsupportedError if they differ. One kernel serves all shapes of a dtype.
void check_decoding_kernel(DType dtype, Device device, const Context& context);

}  // namespace faltung
