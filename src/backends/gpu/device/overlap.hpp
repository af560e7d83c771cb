// What a kernel does while the one ahead of it in the stream is still ending. Both the host and the
// device compile this file.
#pragma once

#include "backends/gpu/device/fast_divmod.hpp"

namespace faltung::gpu::kernels {

/// Runs of an input to bring into the L2 cache. Each of the grid's first blocks asks for one piece.
struct Prefetch {
  const char* first = nullptr;
  Long run_stride = 0;  ///< In bytes. Like all sizes here, a multiple of 16.
  FastDivmod pieces_per_run;
  int pieces = 0;
  int piece_bytes = 0;
};

/// Every kernel's last parameter.
struct Overlap {
  static constexpr int kInputs = 2;

  Prefetch inputs[kInputs];
  bool waits = true;  ///< False if the template does the waiting itself.
};

}  // namespace faltung::gpu::kernels
