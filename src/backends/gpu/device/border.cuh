// The border rule: where a kernel reads what lies beyond the ends of its source. A position past
// the border may get anything. Only results that are dropped, and zeros that are filled in, meet
// it.
#pragma once

#include "backends/gpu/device/elements.cuh"
#include "backends/gpu/device/fusion.cuh"

namespace faltung::gpu::kernels {

constexpr BorderAxis border_of(int axis) {
  constexpr Fusion fusion = kFusion;
  return fusion.borders[axis];
}
constexpr bool has_border(int axis) { return border_of(axis).kind != Border::zeros; }

inline constexpr bool kHasBorders = has_border(0) || has_border(1) || has_border(2);

/// Where to read for a position, or for an aligned run of kRun columns. That may lie outside. A
/// run that is reflected or replicated is read from the nearest inside, and then goes through
/// `as_border`.
template <int kRun = 1>
int bordered(int axis, int at, int extent) {
  const Border kind = border_of(axis).kind;
  if (kRun == 1 || kind == Border::zeros || kind == Border::circular)
    return unpadded(kind, at, extent);
  return min(max(at, 0), extent - kRun);
}

/// The run at column `at`, from the one that was read for it. The border is narrower than a run.
template <class T, int kRun>
Pack<T, kRun> as_border(const Pack<T, kRun>& nearest, int at, int extent) {
  constexpr BorderAxis border = border_of(2);
  if constexpr (kRun == 1 || border.kind == Border::zeros || border.kind == Border::circular) {
    return nearest;
  } else {
    struct Run {
      T elements[kRun];
    };
    const auto inside = __builtin_bit_cast(Run, nearest);
    Run run = inside;
#pragma unroll
    for (int i = 1; i <= border.before; ++i) {
      if (at < 0) run.elements[kRun - i] = inside.elements[unpadded(border.kind, -i, kRun)];
    }
#pragma unroll
    for (int i = 0; i < border.after; ++i) {
      if (at >= extent) run.elements[i] = inside.elements[unpadded(border.kind, kRun + i, kRun)];
    }
    return __builtin_bit_cast(Pack<T, kRun>, run);
  }
}

}  // namespace faltung::gpu::kernels
