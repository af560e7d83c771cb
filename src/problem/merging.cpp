#include "problem/merging.hpp"

#include "problem/shape.hpp"

namespace faltung::gpu {
namespace {

/// Kernels count positions in 32 bits.
constexpr int64_t kLongestAxis = 1 << 28;

/// Whether a patch's taps and the channels lie like one run of channels.
bool runs_on(const Layout& layout, int a, int64_t channels, int64_t taps, bool taps_outside) {
  if (channels == 1) return true;
  return taps_outside ? layout.spatial.at(a) == channels * layout.channel
                      : layout.channel == taps * layout.spatial.at(a);
}

bool merge_patches(Problem& problem, int a) {
  Axis& axis = problem.axes.at(a);
  const bool patches = axis.kernel > 1 && axis.dilation == 1 && axis.pad == 0 &&
                       axis.in == axis.out * axis.kernel &&
                       (axis.stride == axis.kernel || axis.out == 1);
  if (!patches || problem.groups > 1 || problem.bias == Bias::x || has_affine(problem))
    return false;
  for (const bool outside : {true, false}) {
    if (!runs_on(problem.x, a, problem.in_channels, axis.kernel, outside) ||
        !runs_on(problem.w, a, problem.in_channels, axis.kernel, outside)) {
      continue;
    }
    if (!outside || problem.in_channels == 1) {
      problem.x.channel = problem.x.spatial.at(a);
      problem.w.channel = problem.w.spatial.at(a);
    }
    problem.x.spatial.at(a) *= axis.out > 1 ? axis.kernel : 0;
    problem.w.spatial.at(a) = 0;
    problem.in_channels *= axis.kernel;
    axis = {.in = axis.out, .out = axis.out};
    return true;
  }
  return false;
}

/// Moves `count` steps of these strides into the width, if they continue it.
bool extend_width(Problem& problem, int64_t count, int64_t& x_stride, int64_t& y_stride) {
  Axis& width = problem.axes[kWidth];
  int64_t& x_step = problem.x.spatial[kWidth];
  int64_t& y_step = problem.y.spatial[kWidth];
  if (!is_plain(width) || count > kLongestAxis / width.in) return false;
  if (width.in == 1) {
    x_step = x_stride;
    y_step = y_stride;
  } else if (x_stride != width.in * x_step || y_stride != width.in * y_step) {
    return false;
  }
  width.out = width.in *= count;
  x_stride = y_stride = 0;
  return true;
}

}  // namespace

bool is_plain(const Axis& axis) { return axis == Axis{.in = axis.in, .out = axis.in}; }

Problem with_merged_axes(Problem problem) {
  while (merge_patches(problem, kWidth) || merge_patches(problem, kHeight) ||
         merge_patches(problem, kDepth)) {
  }
  for (const int a : {kHeight, kDepth}) {
    Axis& axis = problem.axes.at(a);
    if (is_plain(axis) &&
        extend_width(problem, axis.in, problem.x.spatial.at(a), problem.y.spatial.at(a))) {
      axis = {};
    }
  }
  if (!is_per_sample(problem) &&
      extend_width(problem, problem.batch, problem.x.outer, problem.y.outer))
    problem.batch = 1;
  return problem;
}

}  // namespace faltung::gpu
