// Vector kernels that move a block of elements between a tensor and a tile of sums.
#pragma once

#include "faltung/tensor.hpp"
#include "support/integers.hpp"

namespace faltung::cpu {

/// Three nested loops of a copy.
struct Block {
  struct Loop {
    int64_t size = 1;
    int64_t from = 0;  ///< Stride of what is read.
    int64_t to = 0;    ///< Stride of what is written.
  };

  Loop plane;
  Loop row;
  Loop column;
};

/// Any strides are served. The fast ones write with unit stride along columns, and read with unit
/// stride along columns or, transposing, along rows.
using Move = void (*)(const void* from, void* to, const Block&);

/// The moves for one element type, whose tiles hold its Accumulator.
struct Moves {
  Move load;
  Move store;
  Move add;  ///< Adds the tile to the tensor.
};

Moves moves_for(DType dtype);

/// Loads each bf16 into the lower half of a word, and the one `partner` further on into the upper.
using PairingLoad = void (*)(const void* from, int64_t partner, void* to, const Block&);

/// Null on targets that have no bf16 dot product.
PairingLoad pairing_load();

}  // namespace faltung::cpu
