#pragma once

#include "backends/norm.hpp"

namespace faltung {

/// Runs a norm on random scratch tensors, and holds a sample of the last group's results against
/// the definition. Throws OutOfMemoryError.
bool agrees_with_reference(const Norm& norm, const NormFunction& run, std::size_t workspace_size,
                           Device device, const Context& context);

}  // namespace faltung
