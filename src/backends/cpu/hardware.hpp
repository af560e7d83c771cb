// What the operating system says of the processor.
#pragma once

#include <string>

#include "support/integers.hpp"

namespace faltung::cpu {

/// As the system spells it, since stored tuning results hold this text.
std::string model_name();
/// The bytes of one core's second-level cache, or of its share of one. Zero or less if unknown.
int64_t level_two_bytes();

}  // namespace faltung::cpu
