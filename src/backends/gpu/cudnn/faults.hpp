// What cuDNN accepts and then gets wrong, as the conformance tests show for version 9.19. Engines'
// numbers change between versions, so each rule goes by the problem and by an engine's notes.
#pragma once

#include <string>

#include "faltung/problem.hpp"

namespace faltung::gpu::cudnn {

/// Why no engine may have the problem, or nothing.
std::string known_fault(const Problem& problem);

struct Method {
  bool tensor_cores = false;
  bool transform = false;
};

/// Whether an engine that works in this way may have a problem without a known fault.
bool is_trusted(Method method, const Problem& problem);

}  // namespace faltung::gpu::cudnn
