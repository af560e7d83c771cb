#pragma once

namespace faltung::gpu {

/// What tile choices and cost estimates know of a GPU. The defaults describe an H100 SXM.
struct Hardware {
  int capability = 90;  ///< Ten times NVIDIA's major version, plus the minor. Zero on AMD's.
  int multiprocessors = 132;
  int shared_bytes = 227 << 10;  ///< The most that one block can have.
  double clock = 1.98e9;         ///< Cycles a second.
  double bandwidth = 3.0e12;     ///< Bytes a second that a plain copy moves.

  bool dependent_launch =
      false;  ///< Whether a launch can start before the one ahead of it has ended.

  /// Instructions a second, counted for each thread, if every scheduler issues in every cycle.
  [[nodiscard]] double issue_rate() const { return multiprocessors * 128 * clock; }
};

/// The caches move global memory in sectors, and keep it in lines of several sectors.
inline constexpr int kSectorBytes = 32;
inline constexpr int kCacheLineBytes = 128;
/// Neighbouring words of shared memory lie in different banks, each of which serves one at a time.
inline constexpr int kBanks = 32;

/// What a kernel costs before it does anything, in seconds.
inline constexpr double kLaunchSeconds = 2.5e-6;

}  // namespace faltung::gpu
