#pragma once

#include "backends/norm.hpp"

namespace faltung::cpu {

NormCandidate norm_candidate(const Norm& norm);

}  // namespace faltung::cpu
