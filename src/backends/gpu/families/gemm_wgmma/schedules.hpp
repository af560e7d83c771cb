// The ways to run a layer, each with its counts and a function that writes its program.
#pragma once

#include <functional>
#include <tuple>

#include "backends/gpu/families/gemm_wgmma/cost.hpp"
#include "backends/gpu/families/gemm_wgmma/layer.hpp"

namespace faltung::gpu::wgmma {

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
    return std::tuple(windows.part.count(), windows.source.line_bytes,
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

}  // namespace faltung::gpu::wgmma
