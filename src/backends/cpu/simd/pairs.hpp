// Pairs of neighbouring positions, for the bf16 dot product. One of two may lie in the padding, and
// taps begin at odd positions too, so these pairs are made after a tile has been loaded.
//
// A bf16 that was widened to f32 fills only the upper half of its word. Its partner in the sum goes
// into the lower half. So a tile keeps its layout, and a kernel takes every other step of the sum.
#pragma once

#include <cstdint>

namespace faltung::cpu {

/// For each element.
inline constexpr double kCyclesToPair = 0.15;

/// Gives each word of a tile the upper half of the one that is `partner` words further on. The tile
/// ends with a vector's worth of room.
void pair_up(void* tile, std::int64_t words, std::int64_t partner);

}  // namespace faltung::cpu
