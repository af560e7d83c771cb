// What the host hands to the norm kernels.
#pragma once

#include "backends/gpu/device/arguments.hpp"
#include "backends/norm_sets.hpp"

namespace faltung::gpu::kernels {

/// The norm kernels' first parameter.
struct NormPointers {
  NormOperands operands;
  void* workspace;
};

/// How a kernel walks its tensors. See tile.cuh.
struct NormWalk {
  int run;      ///< Elements in a pack.
  bool planes;  ///< Otherwise a pack spans columns.
  bool ragged;  ///< Planes begin and end inside packs.
  bool cut;     ///< The tensor ends inside a pack.
};

/// What happens to each element. The flags say which tensors take part.
struct NormMath {
  ActivationKind activation;
  bool x;
  bool residual;
  bool y;
  bool more_dy;
  bool dresidual;
  bool dx;
};

struct NormArguments {
  SetLayout sets;
  Long partials_offset;  ///< In the workspace, in bytes.
  double slope;          ///< Of the activation.

  Long positions;
  Long slice_elements;
  Long elements;
  int columns;
  int steps;                    ///< Packs down one column of one slice.
  FastDivmod columns_in_plane;  ///< One, unless a row is a sample.
  FastDivmod channels;
  FastDivmod plane_steps;  ///< The packs that one plane can touch.

  FastDivmod column_blocks;
  FastDivmod splits;
  FastDivmod column_lanes;
  FastDivmod step_lanes;
};

struct MergeArguments {
  SetLayout sets;
  Long partials_offset;
  int sets_per_block;
};

}  // namespace faltung::gpu::kernels
