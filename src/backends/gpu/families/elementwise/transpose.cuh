// Transposes a batch of dense matrices from x to y, which is what turns channels-first into
// channels-last and back. A block passes one tile through shared memory, so that both its reads and
// its writes are packs along memory. It is bound by memory.
#pragma once

#include "backends/gpu/device/elements.cuh"
#include "backends/gpu/families/elementwise/config.hpp"

namespace faltung::gpu::kernels {

template <class T, TransposeTile kTile>
void transpose(const Pointers& pointers, const TransposeArguments& matrix) {
  using Bits = Select<sizeof(T) == 2, unsigned short, T>;
  struct alignas(sizeof(T) * kTile.read_run) Read {
    Bits elements[kTile.read_run];
  };
  struct alignas(sizeof(T) * kTile.write_run) Written {
    Bits elements[kTile.write_run];
  };
  constexpr int kReadsPerRow = kTile.columns / kTile.read_run;
  constexpr int kWritesPerColumn = kTile.rows / kTile.write_run;
  constexpr int kReadRounds = (kTile.rows * kReadsPerRow + kTile.threads - 1) / kTile.threads;
  constexpr int kWriteRounds =
      (kTile.columns * kWritesPerColumn + kTile.threads - 1) / kTile.threads;

  const auto column_tiles = static_cast<unsigned>((matrix.columns - 1) / kTile.columns + 1);
  const auto row_tiles = static_cast<unsigned>((matrix.rows - 1) / kTile.rows + 1);
  const Long first_column = Long{blockIdx.x % column_tiles} * kTile.columns;
  const Long first_row = Long{blockIdx.x / column_tiles % row_tiles} * kTile.rows;
  const Long start = blockIdx.x / column_tiles / row_tiles * matrix.rows * matrix.columns;
  const auto rows = static_cast<int>(min(matrix.rows - first_row, Long{kTile.rows}));
  const auto columns = static_cast<int>(min(matrix.columns - first_column, Long{kTile.columns}));
  const Bits* const from =
      static_cast<const Bits*>(pointers.x) + start + first_row * matrix.columns + first_column;
  Bits* const to = static_cast<Bits*>(pointers.y) + start + first_column * matrix.rows + first_row;
  Bits* const tile = reinterpret_cast<Bits*>(shared_memory());

  // Start all reads, then spread them over the tile.
  Read reads[kReadRounds] = {};
#pragma unroll
  for (int round = 0; round < kReadRounds; ++round) {
    const int job = round * kTile.threads + threadIdx.x;
    const int row = job / kReadsPerRow;
    const int column = job % kReadsPerRow * kTile.read_run;
    if (row >= rows || column >= columns) continue;
    reads[round] = *reinterpret_cast<const Read*>(from + row * matrix.columns + column);
  }
#pragma unroll
  for (int round = 0; round < kReadRounds; ++round) {
    const int job = round * kTile.threads + threadIdx.x;
    if (job >= kTile.rows * kReadsPerRow) continue;
    Bits* const place =
        tile + job / kReadsPerRow * kTile.pitch + job % kReadsPerRow * kTile.read_run;
#pragma unroll
    for (int i = 0; i < kTile.read_run; ++i) place[i] = reads[round].elements[i];
  }
  __syncthreads();

  // Gather each pack from a column.
#pragma unroll
  for (int round = 0; round < kWriteRounds; ++round) {
    const int job = round * kTile.threads + threadIdx.x;
    const int column = job / kWritesPerColumn;
    const int row = job % kWritesPerColumn * kTile.write_run;
    if (row >= rows || column >= columns) continue;
    Written pack;
#pragma unroll
    for (int i = 0; i < kTile.write_run; ++i)
      pack.elements[i] = tile[(row + i) * kTile.pitch + column];
    *reinterpret_cast<Written*>(to + column * matrix.rows + row) = pack;
  }
}

}  // namespace faltung::gpu::kernels
