#pragma once

#include "backends/backend.hpp"

namespace faltung::cpu {

Executable gatherer_for(const Gather& gather);

}  // namespace faltung::cpu
