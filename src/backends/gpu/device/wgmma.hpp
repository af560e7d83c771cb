// How kernels that hand swizzled lines to wgmma lay out their shared memory.
#pragma once

#include "backends/gpu/device/pipeline.hpp"

namespace faltung::gpu::kernels {

/// The swizzle repeats after eight of the longest lines, and every tile starts at such a multiple.
inline constexpr int kTileAlignment = 1024;
inline constexpr int kLongestLine = 128;
/// Tensor cores take lines in groups of so many, and of each line this many bytes in one step.
inline constexpr int kGroupLines = 8;
inline constexpr int kStepBytes = 2 * kChunkBytes;

/// The barriers, and what it takes to align the tiles after them.
inline constexpr int kWgmmaHeadBytes = 3 * kBarriersPerRing * 8;
inline constexpr int kWgmmaSpareBytes = kWgmmaHeadBytes + kTileAlignment;

}  // namespace faltung::gpu::kernels
