// How a tiling's threads read and write the tensors: the widest accesses that the strides and the
// alignment allow, laid out in shared memory so that neighbouring threads use different banks.
#pragma once

#include "backends/gpu/families/gemm_mma/tiling.hpp"

namespace faltung::gpu::gemm {

/// What a tensor's layout allows, whatever the tiling.
struct AccessWidth {
  bool channels_last = false;
  int vector = 1;  ///< Along the channels if they are last, and else along the columns.

  /// `channels` is the size of a bundle.
  static AccessWidth of(const Problem& problem, Operand operand, int channels);
};

/// These need the box, the part, the source's planes and `cp_async`, and the columns' cell,
/// channels and count to be set.
void lay_out_source(Tiling& tiling, const AccessWidth& access);
void lay_out_target(Tiling& tiling, const AccessWidth& access);
void plan_stores(Tiling& tiling, const AccessWidth& access);

/// Whether every offset within a job's boxes fits 32 bits. Far channels count only as one step.
bool is_compact(const Tiling& tiling);

}  // namespace faltung::gpu::gemm
