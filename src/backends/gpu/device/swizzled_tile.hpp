// A matrix whose lines run through the planes of all samples, and its tiles in shared memory.
// Lengths and offsets count 16 bits, so an element of f32 counts twice.
#pragma once

#include "backends/gpu/device/fast_divmod.hpp"

namespace faltung::gpu::kernels {

/// The elements of a line that neighbouring threads move together.
inline constexpr int kStrip = 64;

struct MatrixView {
  int lines;
  int line_bytes;  ///< From one to the next.
  int length;
  FastDivmod run;  ///< Elements of a line that are adjacent in memory.
  Long run_stride;

  [[nodiscard]] constexpr Long offset(int along) const {
    const int within_run = run.divmod(along);
    return along * run_stride + within_run;
  }
};

/// Part of a matrix in shared memory, strip after strip. It is swizzled: chunk i of line j lies at
/// place i ^ j % 8. So eight chunks from one line, or from one place of eight, never share a bank;
/// and a line stays together, without which asynchronous copies run at a quarter of their speed.
struct SwizzledTile {
  static constexpr int kLineBytes = 2 * kStrip;
  static constexpr int kAlignment = 8 * kLineBytes;

  int lines;
  int length;

  [[nodiscard]] constexpr unsigned offset(unsigned line, unsigned along) const {
    return (along / kStrip * lines + line) * kLineBytes + (along % kStrip * 2 ^ line % 8 * 16);
  }
  /// The offset that far on from another. Within a strip and eight lines, no sum may carry.
  [[nodiscard]] constexpr unsigned moved(unsigned from, unsigned line, unsigned along) const {
    const unsigned by = offset(line, along);
    return (from ^ by % kLineBytes) + by / kLineBytes * kLineBytes;
  }
  [[nodiscard]] constexpr int bytes() const { return 2 * lines * length; }
};

}  // namespace faltung::gpu::kernels
