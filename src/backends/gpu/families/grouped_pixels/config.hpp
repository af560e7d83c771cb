// The shape of the work of the kernel for narrow channels-last groups, which the host chooses and
// the kernel is compiled for.
//
// A chunk of a pixel is an octet of channels. A bundle is one group, or as many narrower ones as
// fill an octet, whose weights then lie on the diagonal of an 8x8 matrix. A block keeps to a slab
// of neighbouring bundles. A job is a box of the target's rows and columns, and a few slices of its
// depth, which the block takes one step at a time.
//
// A term is one octet of a bundle's source at one tap of the rows and columns. Two terms, at the
// sixteen positions of a tile, are the left operand of a product:
//
//   worker     rows        columns               sums over     right operand
//   product    positions   the target's octets   terms         the weights, kept in registers
//   gradient   terms       the target's octets   positions     the factor: y, or x if reversed
//
// The forward and data passes have the first worker, the weight pass has the second, and the
// backward pass has both, on one box of y.
#pragma once

#include "backends/gpu/device/arguments.hpp"
#include "backends/gpu/device/wgmma.hpp"

namespace faltung::gpu::kernels {

inline constexpr int kOctet = kChunkBytes / 2;
inline constexpr int kTilePositions = 16;

/// A slice of a slab in shared memory. One chunk of eight neighbouring pixels has all the banks:
/// either the chunks are swizzled as the TMA does it, or the pixels lie an odd number of them
/// apart.
struct PixelBox {
  int rows, columns;
  int pixels;  ///< With those that round it up to whole tiles.
  int chunks;  ///< Of one pixel.

  [[nodiscard]] constexpr bool is_swizzled() const { return chunks % 2 == 0 && chunks <= 8; }
  /// The chunks that the TMA moves of each pixel. One that only pads it must lie past the channels.
  [[nodiscard]] constexpr int moved_chunks() const { return is_swizzled() ? chunks : chunks | 1; }
  [[nodiscard]] constexpr int moved_bytes() const {
    return rows * columns * moved_chunks() * kChunkBytes;
  }
  [[nodiscard]] constexpr int pitch() const {
    return (chunks == 6 ? 8 : moved_chunks()) * kChunkBytes;
  }
  [[nodiscard]] constexpr int bytes() const {
    return (pixels * pitch() + kTileAlignment - 1) / kTileAlignment * kTileAlignment;
  }
  /// Where the byte lies that would be at this offset without a swizzle.
  [[nodiscard]] constexpr int place(int plain) const {
    return is_swizzled() ? plain ^ (plain >> 3 & (pitch() - kChunkBytes)) : plain;
  }
};

/// How a block's threads lie over a box, to copy it. Each keeps its vector of channels, and moves
/// on by so many columns and rows.
struct BoxThreads {
  int vectors, columns, rows;

  [[nodiscard]] constexpr int count() const { return vectors * columns * rows; }
  [[nodiscard]] constexpr int rounds(const PixelBox& box) const {
    return ((box.columns - 1) / columns + 1) * ((box.rows - 1) / rows + 1);
  }
};

struct PixelAxis {
  int kernel = 1, stride = 1, dilation = 1;
  int box = 1;  ///< In the target.

  [[nodiscard]] constexpr int haloed() const {
    return (box - 1) * stride + (kernel - 1) * dilation + 1;
  }
};

struct GroupedPixelsConfig {
  PixelAxis axes[3];
  bool reversed = false;  ///< Whether y is the source.
  /// The channels of one group.
  int source_width = 1, target_width = 1;
  int vector = kOctet;  ///< The channels in one access to global memory.
  bool weights_last = false;
  bool sums_bias = false;
  int bundles = 1;
  int warps = 1;  ///< For each bundle.
  /// A bundle's warps are teams, which share the tiles. In the product a team's warps have parts of
  /// the target's octets, and in the gradient parts of the terms. Zero leaves that worker out.
  int product_parts = 0, gradient_parts = 0;
  int tiles = 1;
  int stages = 2;
  bool tma = false;

  [[nodiscard]] constexpr int threads() const { return 32 * bundles * warps; }
  [[nodiscard]] constexpr bool has_product() const { return product_parts > 0; }
  [[nodiscard]] constexpr bool has_gradient() const { return gradient_parts > 0; }
  [[nodiscard]] constexpr bool is_diagonal() const { return source_width < kOctet; }
  /// Of one bundle.
  [[nodiscard]] constexpr int source_octets() const { return (source_width - 1) / kOctet + 1; }
  [[nodiscard]] constexpr int target_octets() const { return (target_width - 1) / kOctet + 1; }
  [[nodiscard]] constexpr int slice_taps() const { return axes[1].kernel * axes[2].kernel; }
  [[nodiscard]] constexpr int taps() const { return axes[0].kernel * slice_taps(); }
  [[nodiscard]] constexpr int terms() const { return slice_taps() * source_octets(); }
  [[nodiscard]] constexpr int pairs() const { return (terms() + 1) / 2; }

  /// Of one warp.
  [[nodiscard]] constexpr int product_tiles() const { return tiles * product_parts / warps; }
  [[nodiscard]] constexpr int product_octets() const { return target_octets() / product_parts; }
  [[nodiscard]] constexpr int gradient_tiles() const { return tiles * gradient_parts / warps; }
  [[nodiscard]] constexpr int gradient_pairs() const { return (pairs() - 1) / gradient_parts + 1; }

  [[nodiscard]] constexpr PixelBox source() const {
    const int rows = axes[1].haloed();
    const int columns = axes[2].haloed();
    return {rows, columns, rows * columns, bundles * source_octets()};
  }
  [[nodiscard]] constexpr PixelBox target() const {
    return {axes[1].box, axes[2].box, tiles * kTilePositions, bundles * target_octets()};
  }
  [[nodiscard]] constexpr BoxThreads threads_of(const PixelBox& box) const {
    const int vectors = box.chunks * kOctet / vector;
    const int pixels = threads() / vectors;
    const auto with = [&](int columns) {
      return BoxThreads{vectors, columns,
                        pixels / columns < box.rows ? pixels / columns : box.rows};
    };
    BoxThreads best = with(box.columns < pixels ? box.columns : pixels);
    for (int cuts = 2; cuts <= 4; ++cuts) {
      const int columns = (box.columns - 1) / cuts + 1;
      if (columns <= pixels && with(columns).rounds(box) < best.rounds(box)) best = with(columns);
    }
    return best;
  }
  /// A position meets a term at the sum of these two offsets into the source's box. Past the last
  /// of either, that one stands in.
  [[nodiscard]] constexpr int position_offset(unsigned position) const {
    const unsigned width = axes[2].box;
    const unsigned last = axes[1].box * width - 1;
    const unsigned at = position < last ? position : last;
    const unsigned pixel =
        at / width * axes[1].stride * source().columns + at % width * axes[2].stride;
    return static_cast<int>(pixel) * source().pitch();
  }
  [[nodiscard]] constexpr int term_offset(unsigned term) const {
    const unsigned last = terms() - 1;
    const unsigned at = term < last ? term : last;
    const unsigned tap = at / source_octets();
    const unsigned pixel = tap / axes[2].kernel * axes[1].dilation * source().columns +
                           tap % axes[2].kernel * axes[2].dilation;
    return static_cast<int>(pixel * source().pitch() + at % source_octets() * kChunkBytes);
  }

  /// The slab's filters, and the weights of each.
  [[nodiscard]] constexpr int filters() const {
    return (reversed ? source() : target()).chunks * kOctet;
  }
  [[nodiscard]] constexpr int filter_size() const {
    return (reversed ? target_width : source_width) * taps();
  }
  /// Whether the partial sums lie by filter, tap and channel, for the reduction that takes channels
  /// in fours.
  [[nodiscard]] constexpr bool sums_last() const { return source_width % 4 == 0; }
  /// The place in the slab's weights of the one between two of its channels, which are of one
  /// group. `tap` counts along the source.
  [[nodiscard]] constexpr unsigned weight_at(unsigned source_channel, unsigned target_channel,
                                             unsigned tap, bool channels_last) const {
    const unsigned width = reversed ? target_width : source_width;
    const unsigned filter = reversed ? source_channel : target_channel;
    const unsigned channel = (reversed ? target_channel : source_channel) % width;
    const unsigned own_tap = reversed ? taps() - 1 - tap : tap;
    return filter * filter_size() +
           (channels_last ? own_tap * width + channel : channel * taps() + own_tap);
  }

  // Shared memory holds the stages, each with a source and perhaps a factor, and then two boxes of
  // results. The weights first pass through the place of those. At the end, the gradient's sums
  // pass through all of it. The TMA's barriers come last.
  [[nodiscard]] constexpr int stage_bytes() const {
    return source().bytes() + (has_gradient() ? target().bytes() : 0);
  }
  [[nodiscard]] constexpr int results_start() const { return stages * stage_bytes(); }
  [[nodiscard]] constexpr int barriers_start() const {
    const auto larger = [](int a, int b) { return a > b ? a : b; };
    const int weights = filters() * filter_size();
    const int results = has_product() ? 2 * larger(target().bytes(), weights) : 0;
    const int sums = has_gradient() ? 4 * larger(weights, threads() * vector) : 0;
    return larger(results_start() + results, sums);
  }
  [[nodiscard]] constexpr int shared_bytes() const { return barriers_start() + 8 * stages; }
};

/// Offsets within a sample count in 32 bits. They may wrap round outside the tensor.
struct PixelTensor {
  Long sample_stride;
  unsigned strides[3];
  int extent[3];
  int channels;

  [[nodiscard]] constexpr unsigned offset(int slice, int row, int column) const {
    return slice * strides[0] + row * strides[1] + column * strides[2];
  }
  [[nodiscard]] constexpr Long offset(const Origin& at) const {
    return at.sample * sample_stride + at.channel + offset(at.at[0], at.at[1], at.at[2]);
  }
};

struct GroupedPixelsArguments {
  DeviceProblem problem;       ///< The product's pass, if there is one.
  PixelTensor source, target;  ///< The factor is laid out as the target.
  int start[3];  ///< Where in the source the window of the target's first position starts.
  FastDivmod slabs, boxes[3];
  int walk;          ///< The target's slices in a job.
  FastDivmod steps;  ///< Of a job: the source's slices.
  int jobs, splits;
};

struct GroupedPixelsTmaArguments {
  /// A launch has mappings for as many of these as it uses: the factor or the target, or both.
  TensorMap source, others[2];
  GroupedPixelsArguments rest;
};

}  // namespace faltung::gpu::kernels
