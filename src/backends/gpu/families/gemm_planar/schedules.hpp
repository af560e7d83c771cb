// The ways to run a layer, each with its counts and a function that writes its program. A problem's
// axes are merged already.
#pragma once

#include <array>
#include <functional>
#include <tuple>
#include <utility>

#include "backends/gpu/families/gemm_planar/rows.hpp"

namespace faltung::gpu::planar {

/// Shares a multiprocessor's registers among one to three consumers and a producer. A block starts
/// with at most 255 for each thread of two warpgroups, 168 of three, and 128 of four.
inline kernels::PipelineConfig pipeline_for(int consumers) {
  return {.wgmma = true,
          .consumers = consumers,
          .consumer_registers = std::array{0, 232, 160}.at(consumers - 1),
          .producer_registers = std::array{0, 40, 32}.at(consumers - 1)};
}

/// What a consumer's thread then has for its sums, windows and operands. If it needs more, the
/// compiler makes each product wait for the one before.
inline int free_registers(const kernels::PipelineConfig& pipeline, kernels::RowRoute route) {
  const int for_edges = route == kernels::RowRoute::runs ? 4 : 0;
  return std::array{232, 216, 140}.at(pipeline.consumers - 1) - for_edges;
}

/// The most columns of one instruction. Its registers must fit those that a thread starts with.
constexpr int most_columns(int consumers) { return consumers < 3 ? 256 : 192; }

template <class Item>
using Visit = std::function<void(const Item&)>;

/// With the pipeline and the columns, these tell schedules apart that are more than near twins.
inline std::pair<int, int> shape_of(const kernels::PlanarConfig& config) {
  return {config.width.cells, config.steps};
}
inline std::pair<int, int> shape_of(const kernels::PlanarGradConfig& config) {
  return {config.filter_rows, config.steps / 6};
}

template <class Config>
struct Schedule {
  Config config;
  int64_t splits = 1;
  int strip_tiles = 1;  ///< Of the forward and data passes.
  Counts counts;
  double seconds = 0;

  [[nodiscard]] auto kind() const {
    return std::tuple(config.pipeline.consumers, config.pipeline.matrices, config.columns,
                      config.source.route, shape_of(config));
  }
};

/// The text of a configuration as its kernel is compiled.
template <class Config>
std::string compiled_literal(Config config) {
  config.source = config.source.with({});
  return literal(config);
}

using ForwardSchedule = Schedule<kernels::PlanarConfig>;
using GradSchedule = Schedule<kernels::PlanarGradConfig>;

/// These call `visit` with each schedule that fits the hardware and the recipe.
void for_each_schedule(const Problem& problem, const Hardware& hardware, const Recipe& wanted,
                       const Visit<ForwardSchedule>& visit);
void for_each_schedule(const Problem& problem, const Hardware& hardware, const Recipe& wanted,
                       const Visit<GradSchedule>& visit);

Program program_of(const Problem& problem, const ForwardSchedule& schedule);
Program program_of(const Problem& problem, const GradSchedule& schedule);

/// What the forward and data passes, and the weight pass, ask beside `refusal`.
std::string forward_refusal(const Problem& problem);
std::string weight_grad_refusal(const Problem& problem);

}  // namespace faltung::gpu::planar
