// The bias gradient: the sum of each channel over the batch and the positions.
#pragma once

#include "backends/cpu/tiles/source.hpp"
#include "faltung/solver.hpp"

namespace faltung::cpu {

/// Adds each channel of a region of a tile to `sums[g * group_stride + channel]`. The tile is that
/// of a stencil from reading_target, so the channels are the region's sources.
template <class T>
void add_channel_sums(const SourceLayout& layout, const T* tile, const Region& region,
                      int64_t group_stride, T* sums);

/// Writes the bias of a weight pass, and nothing else.
Candidate bias_gradient(const Problem& problem, bool use_workspace);

/// Runs a weight kernel that leaves the bias alone, and then the bias gradient.
Candidate followed_by(Candidate weights, const Candidate& bias);

}  // namespace faltung::cpu
