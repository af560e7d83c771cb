// How `cpu.causal` cuts a problem up. A task is a block of channels and a stretch of positions.
#pragma once

#include "backends/cpu/families/causal/tile.hpp"
#include "backends/cpu/passes/candidate.hpp"
#include "backends/sequence_map.hpp"
#include "problem/shape.hpp"

namespace faltung::cpu {

struct CausalScheme {
  static constexpr int64_t kTileElements = 16 << 10;
  static constexpr int64_t kTasksPerThread = 4;
  /// A task's sums take at most this many positions, which bounds their rounding errors.
  static constexpr int64_t kLongestStretch = 1 << 16;

  explicit CausalScheme(const Problem& given) : problem(given) {
    const int64_t taps = problem.axes[kWidth].kernel;
    const int lanes = current_processor().lanes(problem.dtype);
    const bool pixels = nearest_order(problem, Operand::x) == Channels::last || length == 1;
    piece = std::min(length, pixels ? std::max<int64_t>(32, 8 * taps) : 2048);
    const int64_t width = pixels ? lanes : 1;
    // Filters are loaded for each task, and in planes each weight fills a vector.
    const int64_t most = kTileElements / std::max(piece, pixels ? taps : taps * lanes);
    shape = {pixels, lanes, taps, round_up(std::clamp<int64_t>(most, 1, problem.groups), width),
             piece + 3 * taps};
    blocks = ceil_div(problem.groups, shape.channels);
    const int64_t wanted = std::max(ceil_div(kTasksPerThread * planned_threads(), blocks),
                                    ceil_div(positions, kLongestStretch));
    stretch = round_up(ceil_div(positions, wanted), piece);
    splits = ceil_div(positions, stretch);
  }

  [[nodiscard]] double seconds() const {
    constexpr double kBytesPerSecond = 20e9;
    constexpr double kVectorsPerSecond = 5e9;
    return 2e-6 + bytes_moved(problem) / kBytesPerSecond +
           multiply_adds(problem) / shape.lanes / kVectorsPerSecond;
  }

  Problem problem;
  int64_t length = problem.axes[kWidth].in;
  int64_t positions = problem.batch * length;  ///< Stretches run on from one sample to the next.
  CausalShape shape{};
  int64_t piece, blocks, stretch, splits;
  Gradients to{problem.pass};
  bool has_dx = has_elements(problem, to.x);
  bool has_dhistory = has_elements(problem, to.history);
  bool has_dw = has_elements(problem, to.w);
  bool has_db = has_elements(problem, to.bias);
};

}  // namespace faltung::cpu
