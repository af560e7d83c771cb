#include "backends/gpu/families/depthwise_stencil/schedule.hpp"

#include <algorithm>

#include "backends/gpu/codegen/literal.hpp"
#include "backends/gpu/codegen/split_k.hpp"
#include "problem/accuracy.hpp"
#include "support/text.hpp"

namespace faltung::gpu::kernels {

FALTUNG_LITERAL(StencilAxis, kernel, down, up, dilation, pad, outputs, step, taps, before, after,
                folds)
FALTUNG_LITERAL(Stencil, axes, reversed, multiplier, channels, source_run, target_run, sums_source,
                backward)

}  // namespace faltung::gpu::kernels

namespace faltung::gpu::stencil {
namespace {

/// One field of each axis in use, such as "4x8".
std::string along_axes(const Problem& problem, const kernels::Stencil& stencil,
                       int kernels::StencilAxis::* field) {
  Dims values;
  for (int a = 3 - spatial_rank(problem); a < 3; ++a) values.push_back(stencil.axes[a].*field);
  return join(values, "x");
}

}  // namespace

int64_t Schedule::channel_groups(const Problem& problem) const {
  const int64_t channels = view(problem, target_of(problem)).sizes[1];
  return ceil_div(channels, int64_t{lanes.channels} * tiling->stencil.channels);
}

std::vector<int64_t> Schedule::split_lengths(const Problem& problem, const Hardware& hardware,
                                             int64_t granule) const {
  const int64_t at_once =
      int64_t{workload.blocks_per_multiprocessor(hardware)} * hardware.multiprocessors;
  if (at_once == 0 || slices * jobs > kMaxBlocks / 2) return {};
  const int64_t groups = slices * channel_groups(problem) * block_groups();
  const int64_t terms = problem.batch / slices * tiling->tile_count() * tiling->stencil.outputs() *
                        std::max(tiling->walk, 1);
  const int64_t fewest =
      sums_gradients(problem) ? ceil_div(terms, lanes.tiles * kMaxPlainTerms) : 1;
  std::vector<int64_t> lengths;
  for (const int64_t waves : {1, 2, 4, 8, 16, 32, 128}) {
    const int64_t splits = std::max(waves * at_once / groups, fewest);
    const int64_t length = round_up(ceil_div(jobs, splits), granule);
    if (lengths.empty() || lengths.back() != length) lengths.push_back(length);
  }
  return lengths;
}

void Schedule::estimate(const Problem& problem, const Hardware& hardware) {
  workload.blocks = channel_groups(problem) * block_groups() * splits();
  workload.fixed_instructions =
      tiling->fixed_instructions(problem, lanes.channels, workload.threads);
  workload.count_bytes(problem);
  workload.reread_bytes += static_cast<double>(block_groups() - 1) * workload.bytes;
  if (sums_gradients(problem)) workload.partial_bytes = split_k_bytes(problem, splits());
  seconds = workload.seconds(hardware);
}

kernels::StencilArguments Schedule::arguments(const Problem& problem) const {
  return {.problem = device_problem(problem),
          .source = tensor_ref(problem, source_of(problem)),
          .target = tensor_ref(problem, target_of(problem)),
          .w = tensor_ref(problem, Operand::w).strides,
          .channels = static_cast<int>(view(problem, target_of(problem)).sizes[1]),
          .threads = {lanes.channels, lanes.tap_blocks, lanes.tiles},
          .grid = {channel_groups(problem), block_groups(), splits()},
          .slice_splits = splits() / slices,
          .jobs = static_cast<int>(jobs)};
}

std::string Schedule::config(const Problem& problem) const {
  const char* const worker = tiling->stencil.backward       ? "StencilBackward"
                             : problem.pass == Pass::weight ? "StencilWeightGrad"
                                                            : "StencilForward";
  return concat(literal(tiling->stencil), ", ", spatial_rank(problem), ", ", worker);
}

Program Schedule::program(const Problem& problem, const Hardware& hardware,
                          const std::string& more_options, const Instantiation& kernel,
                          std::vector<std::byte> arguments) const {
  const kernels::Stencil& s = tiling->stencil;
  std::string options = concat("tile=", along_axes(problem, s, &kernels::StencilAxis::outputs));
  if (s.axes[kWidth].step > 1) options += ",spread";
  if (s.tap_blocks() > 1)
    options += concat(",taps=", along_axes(problem, s, &kernels::StencilAxis::taps));
  options += concat(more_options,
                    ",lanes=", join(Dims{lanes.channels, lanes.tap_blocks, lanes.tiles}, "x"),
                    ",splits=", splits());

  Program program = workload.program(options, hardware, kernel, std::move(arguments));
  if (sums_gradients(problem)) add_split_k_reduction(program, problem, splits());
  program.parts = splits();
  return program;
}

int64_t weight_bytes(const Problem& problem, const Tiling& tiling, const Lanes& lanes) {
  if (problem.pass == Pass::weight) return 0;
  return int64_t{lanes.channels} * tiling.stencil.weights_pitch() * sum_size(problem.dtype);
}

int exchange_bytes(const Problem& problem, const Tiling& tiling, const Lanes& lanes) {
  const int partials = has_moments(problem) || has_daffine(problem)
                           ? 3 * lanes.threads() * tiling.stencil.channels
                           : 0;
  const int sums =
      sums_gradients(problem)
          ? std::min(tiling.stencil.sums(), kernels::kExchangedSums) * (lanes.threads() + 1)
          : 0;
  return std::max(partials, sums) * sum_size(problem.dtype);
}

std::vector<int> block_lane_choices(const Tiling& tiling, int most) {
  const int64_t groups = ceil_div(tiling.shared_tap_blocks, most);
  std::vector<int> choices{static_cast<int>(ceil_div(tiling.shared_tap_blocks, groups))};
  if (choices.front() > 8)
    choices.push_back(static_cast<int>(ceil_div(tiling.shared_tap_blocks, 4 * groups)));
  return choices;
}

}  // namespace faltung::gpu::stencil
