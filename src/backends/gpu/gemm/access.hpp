// How a tiling's threads read and write the tensors: the widest accesses that the strides and the
// alignment allow, laid out in shared memory so that neighbouring threads use different banks.
#pragma once

#include "backends/gpu/gemm/tiling.hpp"

namespace faltung::gpu::gemm {

/// What a tensor's layout allows, whatever the tiling.
struct Grain {
  bool channels_last = false;
  int vector = 1;  ///< Along the channels if they are last, and else along the columns.

  /// `channels` is the size of a bundle.
  static Grain of(const Problem& problem, Operand operand, int channels);
};

/// These need the box, the part, the source's planes and whether it is verbatim, and the columns'
/// cell, channels and count.
void lay_out_source(Tiling& tiling, const Grain& grain);
void lay_out_target(Tiling& tiling, const Grain& grain);
void plan_stores(Tiling& tiling, const Grain& grain);

/// Whether every offset within a job's boxes fits 32 bits.
bool is_compact(const Tiling& tiling);

}  // namespace faltung::gpu::gemm
