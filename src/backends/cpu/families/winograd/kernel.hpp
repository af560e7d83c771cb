// The transforms of Winograd's F(4x4, 3x3), in f32. Lanes hold adjacent channels.
//
// A 6x6 patch of the source and a 3x3 filter each become 36 points. Their products, summed over
// channels, become a 4x4 patch of the target. The weight pass runs the last two the other way.
#pragma once

#include <span>

#include "backends/cpu/simd/processor.hpp"
#include "support/integers.hpp"

namespace faltung::cpu {

inline constexpr int kPatchSide = 4;
inline constexpr int kPointsSide = 6;
inline constexpr int kPoints = kPointsSide * kPointsSide;

struct Transform {
  struct Strides {
    int64_t row = 0;
    int64_t column = 0;
  };

  const float* from = nullptr;
  float* to = nullptr;
  Strides from_strides;
  Strides to_strides;
  std::span<const Step> squares;  ///< Where each starts in `from` and in `to`.
  int64_t vectors = 0;            ///< Of adjacent channels.
  const float* bias = nullptr;    ///< For points_to_target.
};

struct Transforms {
  void (*source_to_points)(const Transform&);
  void (*filter_to_points)(const Transform&);
  void (*target_to_points)(const Transform&);
  void (*points_to_filter)(const Transform&);
  /// Returns whether every lane was finite before the bias was added.
  bool (*points_to_target)(const Transform&);
};

Transforms winograd_transforms();

}  // namespace faltung::cpu
