// What the host hands to kernels. Both sides compile this file, so it includes nothing.
#pragma once

namespace faltung::gpu::kernels {

using Long = long long;

/// Every kernel's first parameter.
struct Pointers {
  void* x;
  void* w;
  void* y;
  void* bias;
  void* workspace;
};

/// Divides numbers below 2^31 by a multiplication and a shift.
struct Divisor {
  int value = 1;
  unsigned magic = 1;
  int shift = 0;

  constexpr Divisor() = default;
  constexpr Divisor(Long divisor) : value(static_cast<int>(divisor)) {
    while ((1LL << shift) < divisor) ++shift;
    magic = static_cast<unsigned>((((1ULL << shift) - divisor) << 32) / divisor + 1);
  }

  [[nodiscard]] constexpr int divide(int number) const {
    const auto n = static_cast<unsigned>(number);
    const auto high = static_cast<unsigned>(static_cast<unsigned long long>(n) * magic >> 32);
    return static_cast<int>((high + n) >> shift);
  }

  /// Takes the lowest digit off a mixed-radix number.
  constexpr int peel(int& number) const {
    const int quotient = divide(number);
    const int digit = number - quotient * value;
    number = quotient;
    return digit;
  }
};

/// The same for any size, at the price of a real division.
constexpr Long peel(Long& number, Long radix) {
  const Long digit = number % radix;
  number /= radix;
  return digit;
}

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
struct Side {
  Strides strides;
  int extent[3];
};

/// A box's first element.
struct Corner {
  int sample;
  int channel;
  int at[3];
};

constexpr bool within(int at, int extent) {
  return static_cast<unsigned>(at) < static_cast<unsigned>(extent);
}

/// A Problem, field for field.
struct Geometry {
  struct Axis {
    Long in, out, kernel, stride, dilation, pad;
  };

  Long batch, groups, in_channels, out_channels;
  Axis axes[3];
  Strides x, w, y;
  Long bias_stride;
  bool bias;
  bool accumulate;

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

/// The weight pass splits its long sums. Split s writes its share of every sum to slab s of the
/// workspace: the weights in logical order, then the bias. A second kernel adds the slabs.
struct SlabArguments {
  Geometry geometry;
  Long biases;  ///< Zero if the slabs hold none.
  int splits;
  int lanes;  ///< Threads that share one sum.
};

/// The kernels that add slabs have blocks of this many threads, and keep this much shared memory
/// for settling NaNs.
inline constexpr int kSlabThreads = 256;
inline constexpr int kSettlingBytes = kSlabThreads * sizeof(Long);

struct DirectWeightArguments {
  Geometry geometry;
  int splits;  ///< With one, there are no slabs.
};

/// A tensor's axes in the order in which they are walked, the fastest last.
struct Walk {
  Long sizes[5];
  Long from[5];  ///< Strides of what is read.
  Long to[5];    ///< Strides of what is written.
  Long count;    ///< The product of the sizes.
};

struct FillArguments {
  Walk walk;  ///< From the bias, to the tensor.
  bool bias;
  bool accumulate;
};

struct TransposeArguments {
  Long rows;  ///< Of each matrix that is read.
  Long columns;
};

struct ChannelSumArguments {
  Walk walk;  ///< Over one channel's elements.
  Long channels;
  Long channel_stride;
  Long bias_stride;
  int channel_lanes;
  int splits;  ///< With one, there are no slabs.
  bool accumulate;
};

}  // namespace faltung::gpu::kernels
