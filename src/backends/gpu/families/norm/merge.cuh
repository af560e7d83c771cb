// Merging a norm's partials: those of a block's threads, and those of a set.
#pragma once

#include "backends/gpu/device/elements.cuh"
#include "backends/gpu/families/norm/config.hpp"

namespace faltung::gpu::kernels {

/// A norm's vectors hold T or its sums.
template <class T>
struct DeviceScalars {
  using Sum = kernels::Sum<T>;

  static Sum get(const void* vector, bool narrow, Long index) {
    if (sizeof(T) == 2 && narrow) return read(static_cast<const T*>(vector) + index);
    return static_cast<const Sum*>(vector)[index];
  }
  static void put(void* vector, bool narrow, Long index, Sum value) {
    if (sizeof(T) == 2 && narrow)
      return Pack<T, 1>::of(&value).store(static_cast<T*>(vector) + index);
    static_cast<Sum*>(vector)[index] = value;
  }
  static Sum inverse_root(Sum value) { return 1 / sqrt(value); }
};

template <class T>
using DeviceSets = NormSets<DeviceScalars<T>>;

template <class T, class Arguments>
DeviceSets<T> sets_of(const NormPointers& pointers, const Arguments& arguments) {
  char* const workspace = static_cast<char*>(pointers.workspace);
  return {pointers.operands, arguments.sets, workspace, workspace + arguments.partials_offset};
}

template <class T, bool kBackward>
using PartialOf = Select<kBackward, Products<Sum<T>>, Moments<Sum<T>>>;

/// Merges the rows of a matrix in shared memory into its first, in a fixed order. Every thread of
/// the block calls this once it has written its cells, and thread i may then read cell i.
template <class Partial>
void merge_rows(Partial* cells, int rows, int width) {
  __syncthreads();
#pragma unroll 1
  while (rows > 1) {
    const int kept = (rows + 1) / 2;
#pragma unroll 1
    for (int i = threadIdx.x; i < (rows - kept) * width; i += blockDim.x) {
      cells[i].merge(cells[kept * width + i]);
    }
    rows = kept;
    __syncthreads();
  }
}

/// Merges every `stride`th partial of a set, from the `first`.
template <class Partial, class Sets>
Partial merge_partials(const Sets& sets, const SetLayout& layout, int set, int first, int stride) {
  constexpr int kInFlight = 4;
  const int count = static_cast<int>(layout.partials_per_set());
  Partial total;
#pragma unroll 1
  for (; first < count; first += kInFlight * stride) {
    Partial partials[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int index = first + i * stride;
      if (index < count) partials[i] = sets.template partial_of_set<Partial>(set, index);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) total.merge(partials[i]);
  }
  return total;
}

/// Merges and finishes this block's sets. Adjacent threads have adjacent ones.
template <class Partial, class Sets>
void merge_sets(const Sets& sets, const MergeArguments& arguments) {
  const int width = arguments.sets_per_block;
  const int set = blockIdx.x * width + threadIdx.x % width;
  const int lanes = blockDim.x / width;
  const bool exists = set < arguments.sets.sets;
  Partial* const cells = reinterpret_cast<Partial*>(shared_memory());

  grid_dependency_wait();
  cells[threadIdx.x] =
      exists ? merge_partials<Partial>(sets, arguments.sets, set, threadIdx.x / width, lanes)
             : Partial();
  merge_rows(cells, lanes, width);
  if (exists && threadIdx.x < width) sets.finish(set, cells[threadIdx.x]);
}

/// The middle phase as a kernel of its own.
template <class T, bool kBackward>
void norm_merge(const NormPointers& pointers, const MergeArguments& arguments) {
  launch_dependents();
  merge_sets<PartialOf<T, kBackward>>(sets_of<T>(pointers, arguments), arguments);
}

}  // namespace faltung::gpu::kernels
