// The ways to cut a depthwise problem into threads' tiles and blocks of taps, and what each costs.
#pragma once

#include <array>
#include <functional>
#include <string>
#include <vector>

#include "backends/gpu/codegen/fusion.hpp"
#include "backends/gpu/families/depthwise_stencil/config.hpp"

namespace faltung::gpu::stencil {

/// Why the stencil kernels cannot take a problem in any layout, or nothing.
std::string refusal(const Problem& problem);

/// The problem as the rest of this family takes it. A backward pass becomes a data pass that keeps
/// its dw and db. It reads x as its primal, or without a prologue keeps dx for the third tensor.
constexpr Problem as_swept(Problem problem) {
  if (problem.pass != Pass::backward) return problem;
  problem.pass = Pass::data;
  problem.bias = Bias::none;
  if (has_prologue(problem)) std::swap(problem.primal, problem.dx);
  return problem;
}
/// Whether such a problem has sums for the weights, which are split.
constexpr bool sums_gradients(const Problem& problem) {
  return problem.pass == Pass::weight || problem.dw;
}

/// Whether each window that meets the border also holds what that repeats, unless it is circular.
constexpr bool has_narrow_border(const Axis& axis) { return 2 * border_width(axis) < span(axis); }

/// The problem as a stencil whose tiles and blocks are still to be chosen.
kernels::Stencil untiled(const Problem& problem);

/// Calls `visit` with `base` in every tiling that a thread's registers might hold.
void for_each_tiling(const Problem& problem, const kernels::Stencil& base, const Recipe& wanted,
                     const std::function<void(const kernels::Stencil&)>& visit);

/// The tiles that cover an extent.
int tiles_along(const kernels::StencilAxis& axis, int64_t extent);

/// A stencil, and what one thread spends on one tile: with all its taps, or in the weight pass with
/// one block of them.
struct Tiling {
  Tiling(const Problem& problem, const kernels::Stencil& stencil, int instructions_per_access);

  kernels::Stencil stencil;
  std::array<int, 3> tiles{};  ///< Along each axis of the target.
  int shared_tap_blocks = 1;   ///< Blocks of taps that go to different threads.
  double instructions = 0;
  double multiply_adds = 0;  ///< Among those.
  double source_loads = 0;
  double target_accesses = 0;
  double weight_loads = 0;
  int resident_threads = 0;  ///< Zero if the registers do not suffice.
  int walk = 0;  ///< If not zero, a tile stands for so many slices of a walk (walk_kernel.cuh).

  [[nodiscard]] int64_t tile_count() const { return int64_t{tiles[0]} * tiles[1] * tiles[2]; }
  /// What setting up and ending cost a thread, when `channels` lanes share `threads`.
  [[nodiscard]] double fixed_instructions(const Problem& problem, int channels, int threads) const;
};

/// Whether a thread may walk a stencil's tile along the depth.
bool can_walk(const Problem& problem, const kernels::Stencil& stencil);
/// The tiling in which it does, `length` slices at a time.
Tiling walking(const Problem& problem, Tiling tiling, int length);

/// The `count` tilings that take the fewest instructions, allowing for their occupancy.
std::vector<Tiling> most_promising(std::vector<Tiling> tilings, std::size_t count);

}  // namespace faltung::gpu::stencil
