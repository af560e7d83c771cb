// Copies between layouts, for the adapters.
#pragma once

#include "backends/backend.hpp"

namespace faltung::cpu {

CopyFunction copier_for(const Copy& copy);

}  // namespace faltung::cpu
