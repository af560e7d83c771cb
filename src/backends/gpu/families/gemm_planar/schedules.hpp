// The ways to run a layer, each with its counts and a function that writes its program. A problem's
// axes are merged already.
#pragma once

#include <functional>
#include <tuple>

#include "backends/gpu/families/gemm_planar/rows.hpp"

namespace faltung::gpu::planar {

/// The most columns of one instruction. Its registers must fit those that a thread starts with.
constexpr int most_columns(int consumers) { return consumers < 3 ? 256 : 192; }
/// What a consumer needs beside its sums, its windows and its operands.
inline constexpr int kSpareRegisters = 16;
/// And beside those, to clear what lies outside a source that comes by runs.
inline constexpr int kEdgeRegisters = 4;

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
