#pragma once

#include <optional>

#include "backends/gpu/runtime/tensor_mapping.hpp"
#include "problem/shape.hpp"

namespace faltung::gpu {

/// x or y for the TMA, still without a box. Nothing unless the tensor lies in that order, and is
/// aligned as the TMA needs it.
std::optional<TensorMapping> mapping_of(const Problem& problem, Operand operand, Channels channels);

}  // namespace faltung::gpu
