// What the host hands to the kernels of every family. Both sides compile this file and each
// family's config.hpp, so these include no standard header.
#pragma once

#include "backends/gpu/device/fast_divmod.hpp"

namespace faltung::gpu::kernels {

/// Every kernel's first parameter.
struct Pointers {
  void* x;
  void* w;
  void* y;
  void* bias;
  void* workspace;
  void* residual;
  void* segments;
  void* history;
  void* dx;
  void* dw;
  void* db;
  void* dhistory;
  void* moments;
  void* affine;
  void* primal;
  void* daffine;
  void* partials;  ///< Of the moments, or of daffine.
};

struct Strides {
  Long outer;
  Long channel;
  Long spatial[3];

  template <class Index>
  [[nodiscard]] constexpr Long at(Long outer_index, Long channel_index,
                                  const Index (&position)[3]) const {
    return outer_index * outer + channel_index * channel + position[0] * spatial[0] +
           position[1] * spatial[1] + position[2] * spatial[2];
  }
};

/// One operand of a kernel that counts positions in 32 bits.
struct TensorRef {
  Strides strides;
  int extent[3];
};

/// A sample, and a position or a cell in it.
struct Coord {
  unsigned sample;
  unsigned at[3];

  /// The coordinate with this index in a box of these extents.
  static constexpr Coord of(unsigned index, unsigned depth, unsigned height, unsigned width) {
    return {index / width / height / depth,
            {index / width / height % depth, index / width % height, index % width}};
  }
};

/// A box's first element.
struct Origin {
  int sample;
  int channel;
  int at[3];
};

constexpr bool within(int at, int extent) {
  return static_cast<unsigned>(at) < static_cast<unsigned>(extent);
}

/// What the tensor memory accelerator (TMA) needs to know of a tensor and its boxes. Only the
/// driver can write one. See TensorMapping.
struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

/// PaddingMode, in the same order.
enum class Border : unsigned char { zeros, reflect, replicate, circular };

/// The position in an axis whose value the padded axis has at `at`. Zeros leave it outside. The
/// other borders are at most as wide as the axis, less one.
template <class Index>
constexpr Index unpadded(Border border, Index at, Index extent) {
  if (border == Border::zeros || (at >= 0 && at < extent)) return at;
  if (border == Border::replicate) return at < 0 ? 0 : extent - 1;
  if (border == Border::circular) return at < 0 ? at + extent : at - extent;
  return at < 0 ? -at : 2 * (extent - 1) - at;
}

/// Activation::Kind, in the same order.
enum class ActivationKind : unsigned char { none, relu, relu6, leaky_relu, silu, gelu, hardswish };

/// What becomes of a sum of products. The weight pass writes the bias instead of reading it.
struct EpilogueArguments {
  Long bias_stride;
  bool bias;
  bool accumulate;
  bool writes_x;
  double slope;  ///< Of the activation.
};

struct PrologueArguments {
  Long slice_pitch;  ///< In the affine, from one sample's scales to the next one's.
  Long shifts;       ///< Where those start.
  double slope;
};

/// What lies beyond the two ends of an axis of x, and for how many positions windows meet it.
struct BorderAxis {
  Border kind = Border::zeros;
  int before = 0;
  int after = 0;
};

/// The features that a kernel is compiled for. The residual and the primal are laid out as the
/// target.
struct Fusion {
  ActivationKind activation = ActivationKind::none;
  bool residual = false;
  bool moments = false;  ///< See families/norm/layer_sums.cuh.
  ActivationKind prologue = ActivationKind::none;
  bool affine = false;
  bool primal = false;
  BorderAxis borders[3];
};

/// A Problem without sequences.
struct DeviceProblem {
  struct Axis {
    Long in, out, kernel, stride, dilation, pad;
    Border border;  ///< For the kernels that decide a NaN, which all borders share.
  };

  Long batch, groups, in_channels, out_channels;
  Axis axes[3];
  Strides x, w, y;
  EpilogueArguments epilogue;
  PrologueArguments prologue;

  [[nodiscard]] constexpr Long taps() const {
    return axes[0].kernel * axes[1].kernel * axes[2].kernel;
  }
  [[nodiscard]] constexpr Long weights() const {
    return groups * out_channels * in_channels * taps();
  }
  /// The products in one weight's gradient.
  [[nodiscard]] constexpr Long positions() const {
    return batch * axes[0].out * axes[1].out * axes[2].out;
  }
};

/// Split-K: the weight pass cuts its long sums into splits. Each split writes its partial sums to
/// the workspace, after those of the split before: the weights in logical order, then the bias. A
/// second kernel adds them up.
struct SplitKArguments {
  DeviceProblem problem;
  Long biases;  ///< Zero if there is no bias gradient among the partial sums.
  int splits;
  int lanes;      ///< Threads that share one sum.
  bool backward;  ///< Whether the sums go to dw and db, and not to w and the bias.
  bool dense;     ///< Whether the weights lie as their partial sums do.
};

/// The kernels that reduce partial sums have blocks of this many threads, and keep this much shared
/// memory for the NanResolver.
inline constexpr int kSplitKThreads = 256;
inline constexpr int kResolverBytes = kSplitKThreads * sizeof(Long);

}  // namespace faltung::gpu::kernels
