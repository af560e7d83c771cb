// From a caller's sizes and options to the extents of a Problem.
#pragma once

#include <string_view>

#include "faltung/options.hpp"
#include "faltung/problem.hpp"

namespace faltung {

/// The sizes of one of the caller's tensors, and its name for messages.
struct NamedSizes {
  std::string_view name;
  const Dims& sizes;
};

struct Geometry {
  /// Only batch, channels and axes are set. A transposed convolution's input plays y.
  Problem problem;
  Dims output_sizes;
};

/// Throws ArgumentError unless these sizes and options make a convolution.
Geometry resolve_geometry(NamedSizes input, NamedSizes weight, const ConvOptions& options);

}  // namespace faltung
