// The formula in norm.hpp and its derivative as plain loops in fp64. Every norm kernel is held
// against it, so it is meant to be obvious, not fast.
#pragma once

#include <functional>

#include "problem/norm.hpp"

namespace faltung {

/// An element of an operand is named by its offset.
struct NormValues {
  std::function<double(NormOperand, int64_t offset)> read;
  /// Is given each result, before rounding.
  std::function<void(NormOperand, int64_t offset, double value)> write;
  double momentum = 0;
  double eps = 0;
};

/// Works out all results that belong to one group of channels.
void define_group(const Norm& norm, int64_t group, const NormValues& values);

}  // namespace faltung
