// What the host hands to the elementwise kernels.
#pragma once

#include "backends/gpu/device/arguments.hpp"
#include "backends/sequence_map.hpp"

namespace faltung::gpu::kernels {

/// A tensor's axes in the order in which they are walked, the fastest last.
struct Walk {
  Long sizes[5];
  Long from[5];  ///< Strides of what is read.
  Long to[5];    ///< Strides of what is written.
  Long count;    ///< The product of the sizes.
};

struct FillArguments {
  Walk walk;  ///< From the channel's index, to the tensor.
  EpilogueArguments epilogue;
};

struct GatherArguments {
  SequenceMap map;
  Strides x, history, y;
  Long sizes[5];  ///< Of y.
  Long count;
  int axis;  ///< Among the three spatial ones.
  bool channels_last;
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
  int splits;  ///< With one, there are no partial sums.
  bool accumulate;
};

struct TransposeTile {
  int rows;
  int columns;
  int read_run;   ///< Divides the columns of the tile and of the matrix.
  int write_run;  ///< Divides the rows of both.
  int pitch;      ///< Of the tile in shared memory.
  int threads;
};

}  // namespace faltung::gpu::kernels
