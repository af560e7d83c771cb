// The instructions of sm_90 for boxes: the tensor memory accelerator's, and stmatrix.
#pragma once

#include "backends/gpu/device/elements.cuh"

namespace faltung::gpu::kernels {

/// Arrives, and makes the phase last until copies of so many bytes are done too.
inline void arrive_expecting(Barrier* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(bytes)
               : "memory");
}

inline void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// Starts copying a box into shared memory. `at` is its first element along the map's axes.
inline void load_box(void* shared, const TensorMap& map, const int (&at)[5], Barrier* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(shared_address(shared)),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),
      "r"(shared_address(barrier))
      : "memory");
}

/// The same for a channels-last tensor.
inline void load_box(void* shared, const TensorMap& map, const Origin& origin, Barrier* barrier) {
  const int at[5] = {origin.channel, origin.at[2], origin.at[1], origin.at[0], origin.sample};
  load_box(shared, map, at, barrier);
}

/// Starts copying a box out of shared memory.
inline void store_box(const void* shared, const TensorMap& map, const Origin& origin) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5, %6}], [%0];\n"
      "cp.async.bulk.commit_group;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(origin.channel), "r"(origin.at[2]), "r"(origin.at[1]), "r"(origin.at[0]),
      "r"(origin.sample)
      : "memory");
}

/// Returns once the boxes that this thread has stored no longer need their shared memory.
inline void await_stored_boxes() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
/// Returns once they are in global memory too.
inline void await_written_boxes() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

/// The reverse of load_matrices<4, kTransposed>.
template <bool kTransposed>
void store_matrices(void* row, const unsigned (&words)[4]) {
#define FALTUNG_STORE(order)                                                     \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" order                             \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)), \
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])        \
               : "memory")
  if constexpr (kTransposed) {
    FALTUNG_STORE(".trans");
  } else {
    FALTUNG_STORE("");
  }
#undef FALTUNG_STORE
}

}  // namespace faltung::gpu::kernels
