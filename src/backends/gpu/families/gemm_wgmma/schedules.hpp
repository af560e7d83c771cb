// The ways to run a layer, each with its counts and a function that writes its program.
#pragma once

#include <functional>
#include <tuple>

#include "backends/gpu/families/gemm_wgmma/cost.hpp"
#include "backends/gpu/families/gemm_wgmma/layer.hpp"

namespace faltung::gpu::wgmma {

/// Loads into registers need room in the L1 cache, which has what shared memory leaves of this.
/// Shared memory takes one of a few sizes, and the roomy one is the largest but one.
inline constexpr int kSharedAndCacheBytes = 256 << 10;
inline constexpr int kRoomySharedBytes = 195 << 10;

constexpr int cache_bytes(int shared_bytes, const Hardware& hardware) {
  return kSharedAndCacheBytes -
         (shared_bytes <= kRoomySharedBytes ? kRoomySharedBytes : hardware.shared_bytes);
}

template <class Config>
struct Schedule {
  Config config;
  int64_t splits = 1;
  Counts counts;
  double seconds = 0;

  /// Boxes that differ only in their shape are near twins.
  [[nodiscard]] auto kind() const {
    constexpr int kLikeCells = 48;
    const kernels::Windows& windows = config.windows;
    const kernels::PipelineConfig& pipeline = config.pipeline;
    return std::tuple(windows.part.count(), windows.source.line_bytes, windows.source.route,
                      windows.cells.count() / kLikeCells, pipeline.consumers, pipeline.matrices,
                      pipeline.ping_pong);
  }
};

using ForwardSchedule = Schedule<kernels::WgmmaConfig>;
using GradSchedule = Schedule<kernels::WgmmaGradConfig>;

/// These call `visit` with each schedule that fits the hardware and the recipe.
void for_each_schedule(const Layer& layer, const Hardware& hardware, const Recipe& wanted,
                       const Visit<ForwardSchedule>& visit);
void for_each_schedule(const Layer& layer, const Hardware& hardware, const Recipe& wanted,
                       const Visit<GradSchedule>& visit);

Program program_of(const Layer& layer, const ForwardSchedule& schedule);
Program program_of(const Layer& layer, const GradSchedule& schedule);

/// The weight pass on flat planes. It takes few layers, and gives no reason for the others.
std::vector<Program> flat_programs(const Layer& layer, const Hardware& hardware,
                                   const Recipe& wanted);

/// Adds up the partial sums of either weight pass.
Launch reduction(const Layer& layer, int64_t splits);

/// For the kernels of weights.cuh. `run` is the channels of one thread.
kernels::WeightRunsArguments weight_runs(const Layer& layer, int run);

}  // namespace faltung::gpu::wgmma
