#pragma once

#include "faltung/tensor.hpp"

namespace faltung::testing {

/// Decodes a sequence in steps of several lengths, with each kind of state, and holds the results
/// against plain sums. Adds a test failure for each breach.
void check_decoding(Device device);

}  // namespace faltung::testing
