#include "backends/gpu/codegen/prefetch.hpp"

#include <algorithm>

#include "support/integers.hpp"

namespace faltung::gpu {
namespace {

/// It asks for what the program reads in this time. More would hold up the kernel's own loads.
constexpr double kGapSeconds = 2e-6;
constexpr int64_t kAlignment = 16;
constexpr int64_t kShortestPiece = 512;
/// No more than this is sure to stay in the cache.
constexpr double kMostBytes = 8 << 20;

/// The first `share` of a dense tensor's positions, in at most so many pieces.
kernels::Prefetch start_of(const Problem& problem, Operand operand, double share, int64_t most) {
  const View shape = view(problem, operand);
  const int size = size_of(problem.dtype);
  const auto bytes = static_cast<double>(shape.elements()) * size;
  share = std::min({share, 1.0, kMostBytes / bytes});
  // Less than a channels-first sample is the start of each of its planes.
  const bool by_planes = operand != Operand::w && is_dense(problem, operand, Channels::first) &&
                         share * static_cast<double>(problem.batch) < 1;
  const int64_t runs = by_planes ? shape.sizes[1] : 1;
  const int64_t run = static_cast<int64_t>(share * bytes) / runs;
  const int64_t per_run = std::max<int64_t>(std::min(most / runs, run / kShortestPiece), 1);
  return {.run_stride = by_planes ? shape.strides[1] * size / kAlignment * kAlignment : 0,
          .pieces_per_run = per_run,
          .pieces = static_cast<int>(runs * per_run),
          .piece_bytes = static_cast<int>(run / per_run / kAlignment * kAlignment)};
}

}  // namespace

void add_prefetches(Program& program, const Problem& problem, const Hardware& hardware) {
  if (!hardware.dependent_launch || !program.sweeps || program.launches.empty()) return;
  Launch& launch = program.launches.front();
  const int64_t first_wave = std::min<int64_t>(launch.blocks, hardware.multiprocessors);
  const auto add = [&](Operand operand, TensorMapping::Tensor tensor, double share) {
    const bool is_one_block =
        is_dense(problem, operand, Channels::first) || is_dense(problem, operand, Channels::last);
    if (!has_elements(problem, operand) || !is_one_block ||
        member(problem, operand).alignment < kAlignment) {
      return;
    }
    const kernels::Prefetch prefetch = start_of(problem, operand, share, first_wave);
    if (prefetch.piece_bytes > 0) launch.prefetches.emplace_back(tensor, prefetch);
  };
  const double share = kGapSeconds / std::max(program.cost, kGapSeconds);
  if (problem.pass < Pass::weight) add(Operand::w, &kernels::Pointers::w, 1);
  if (problem.pass != Pass::data) add(Operand::x, &kernels::Pointers::x, share);
  if (problem.pass != Pass::forward) add(Operand::y, &kernels::Pointers::y, share);
}

}  // namespace faltung::gpu
