// What the host hands to every Metal kernel. Both sides compile this file. PyTorch passes it as a
// list of 64-bit integers, so it holds nothing else. Only program.hpp includes it.

namespace faltung {  // NOLINT(modernize-concat-nested-namespaces): Metal is C++14.
namespace kernels {

enum { kThreads = 256 };  ///< In each threadgroup.
enum { kX, kW, kY, kBias, kWorkspace, kBuffers };
enum { kForward, kData, kWeight, kChannelSum };

// The tiled kernels' sizes.
enum { kTileSide = 64, kTileDepth = 16 };
// The depthwise kernels': outputs for each thread, and taps for each threadgroup of the weight
// pass.
enum { kRun = 4, kTapsAtOnce = 8 };

struct Strides {
  long outer, channel, spatial[3];
};

struct Extents {
  long in, out, taps, stride, dilation, pad;
};

struct Parameters {
  long offsets[kBuffers];  ///< In bytes, from the start of each buffer.
  long pass;               ///< kChannelSum is a weight pass whose x is all ones.
  long batch, groups, in_channels, out_channels;
  Extents axes[3];
  Strides x, w, y;
  long has_bias, bias_stride, accumulate;
  long channels_last;  ///< Neighbouring threads take neighbouring channels.
  long channel_lanes;  ///< So many of them, in the depthwise weight pass.
  long splits;         ///< Of the weight pass's sums. With one, there are no partial sums.
  long jobs;           ///< Each threadgroup takes one after another, so no extent bounds the grid.
};

}  // namespace kernels
}  // namespace faltung
