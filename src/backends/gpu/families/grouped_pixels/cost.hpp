// What a schedule does, in the counts of model/workload.hpp.
#pragma once

#include "backends/gpu/families/grouped_pixels/config.hpp"
#include "backends/gpu/model/workload.hpp"

namespace faltung::gpu::grouped_pixels {

using Config = kernels::GroupedPixelsConfig;

/// Those in which a thread keeps its weights, and the sums of their gradient.
int weight_registers(const Config& c);
int gradient_registers(const Config& c);

/// What one warp does in one step, and once.
Workload count_step(const Config& c);

/// The bytes of a problem, which all its schedules share.
struct Traffic {
  double all, source, target, split;

  explicit Traffic(const Problem& problem);
  /// Completes a step's counts with those of the whole program.
  void count(const Config& c, const kernels::GroupedPixelsArguments& arguments,
             Workload& workload) const;
};

}  // namespace faltung::gpu::grouped_pixels
