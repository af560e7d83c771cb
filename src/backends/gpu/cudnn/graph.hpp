// A Problem in cuDNN's terms.
#pragma once

#include <string>

#include "backends/gpu/cudnn/api.hpp"
#include "faltung/problem.hpp"

namespace faltung::gpu::cudnn {

/// Why the problem cannot be put to cuDNN, or nothing if it can.
std::string obstacle(const Problem& problem);

/// The one order in which all three operands are dense. For a problem without an obstacle.
Channels common_order(const Problem& problem);

/// The finalized graph of one operation. Throws Error if cuDNN refuses it.
Descriptor operation_graph(const Problem& problem, const Lease& lease);

/// Binds memory to the tensors of such a graph.
Descriptor variant_pack(const Operands& operands, void* workspace);

}  // namespace faltung::gpu::cudnn
