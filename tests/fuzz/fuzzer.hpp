// Each fuzzer defines `fuzz`. A crash, a sanitizer's report or an exception from it is a finding.
#pragma once

#include <string_view>

#include "faltung/error.hpp"

namespace faltung::testing {

void fuzz(std::string_view bytes);

inline void require(bool holds) {
  if (!holds) __builtin_trap();
}

}  // namespace faltung::testing
