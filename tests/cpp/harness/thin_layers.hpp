// Few random problems are long enough for the thin kernels' shifted runs, rounds and several jobs
// in a block. These layers are.
#pragma once

#include "faltung/solver.hpp"

namespace faltung::testing {

/// Checks up to `most` programs of each layer, as planned for a GPU with one multiprocessor.
void check_thin_layers(Device device, int most);

}  // namespace faltung::testing
