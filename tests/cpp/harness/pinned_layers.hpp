// Few random problems are long enough for the thin kernels' shifted runs and rounds, or for a walk
// through a volume. These layers are, and each is pinned to the tilings that it is there for.
#pragma once

#include "faltung/solver.hpp"

namespace faltung::testing {

/// Each checks up to `most` programs of a layer, as planned for a GPU with one multiprocessor.
void check_thin_layers(Device device, int most);
void check_walks(Device device, int most);

}  // namespace faltung::testing
