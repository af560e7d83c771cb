// The problems that both depthwise families can index.
#pragma once

#include <algorithm>
#include <string>

#include "problem/shape.hpp"

namespace faltung::gpu {

/// The longest row of a window that a thread unrolls.
inline constexpr int kMaxUnrolledColumns = 600;

/// Why no depthwise kernel can take a problem, or nothing.
inline std::string depthwise_refusal(const Problem& problem) {
  // Positions and counts in these kernels are 32-bit, with room for sums of a few.
  constexpr int64_t kMaxExtent = 1 << 29;
  constexpr int kMaxStride = 32;
  if (!has_one_channel_per_group(problem)) return "a group has more than one input channel";
  const View y = view(problem, Operand::y);
  if (y.sizes[1] > kMaxExtent || problem.batch > kMaxExtent ||
      taps(problem) > kMaxExtent / y.sizes[1]) {
    return "it counts channels, samples and weights up to 2^29";
  }
  for (const Axis& axis : problem.axes) {
    if (std::max({axis.in, axis.out * axis.stride, span(axis), axis.pad}) > kMaxExtent ||
        axis.dilation > kMaxExtent / kMaxUnrolledColumns) {
      return "it counts positions up to 2^29";
    }
    if (axis.stride > kMaxStride) return "it takes strides up to 32";
  }
  return {};
}

}  // namespace faltung::gpu
