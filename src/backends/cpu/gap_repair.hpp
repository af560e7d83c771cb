#pragma once

#include "backends/backend.hpp"

namespace faltung::cpu {

Executable repairer_for(const GapRepair& repair, DType dtype);

}  // namespace faltung::cpu
