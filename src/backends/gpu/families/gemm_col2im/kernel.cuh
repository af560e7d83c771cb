// Passes that write up to eight channels and read many, on tensor cores: bf16, f16 and TF32, any
// rank, and either layout on either side.
//
// An implicit GEMM would have hardly any columns here, and read the source once for each tap. This
// kernel multiplies each position of the source with all taps at once, and adds the products up
// afterwards: along the walk in a ring of sums, and along the box in shared memory. It is bound by
// global memory up to about 4x4 taps by three channels. No result meets a product that the formula
// lacks, so there is no NaN to repair.
#pragma once

#include "backends/gpu/families/gemm_col2im/gather.cuh"
#include "backends/gpu/families/gemm_col2im/operands.cuh"

namespace faltung::gpu::kernels {

/// A warp's sums for the target slices that the present slice of the source gives to.
template <class T, Col2imConfig kConfig>
class Col2imRing {
 public:
  void add_products(const Col2imRun<T, kConfig>& run) {
#pragma unroll
    for (int slab = 0; slab < kConfig.slabs; ++slab) {
      unsigned left[2][kMatrices][4];
#pragma unroll
      for (int i = 0; i < 2 * kMatrices; ++i) run.operand(slab, i / 2, i % 2, left[i % 2][i / 2]);
#pragma unroll
      for (int i = 0; i < kConfig.axes[0].kernel * kOctets; ++i) {
        const int tap = i / kOctets;
        const int octet = i % kOctets;
        const auto right = Col2imWeights<T, kConfig>::load(slab, tap, octet);
#pragma unroll
        for (int j = 0; j < 2 * kMatrices; ++j) {
          const int step = j / kMatrices;
          multiply_add<2, kFormatOf<T>>(&sums_[tap][octet][j % kMatrices * 4],
                                        left[step][j % kMatrices], &right.words[2 * step]);
        }
      }
    }
  }

  /// Writes the slices that no later step adds to.
  void write_planes(const Col2imRun<T, kConfig>& run, float* planes) const {
    constexpr Col2imConfig c = kConfig;
    constexpr int kEach = c.run() < 4 ? c.run() : 4;
    const unsigned index = threadIdx.x / 4 * c.run();
    if (index >= c.axes[1].box * c.axes[2].box) return;
    const int own = threadIdx.x % 4 * 2;
    planes += own * c.plane_pitch() + c.place(index / c.axes[2].box, index % c.axes[2].box);
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      const int column = i / 2 * 8 + i % 2;
      if (!Col2imColumn<kConfig>(own + column).exists()) continue;
#pragma unroll
      for (int j = 0; j < c.axes[0].stride * c.run(); j += kEach) {
        const int slice = j / c.run();
        const int first = j % c.run();
        // A weight that is not finite has made NaN of the zeros beyond the source.
        Pack<float, kEach> pack;
#pragma unroll
        for (int k = 0; k < kEach; ++k)
          pack.words[k] = run.has(first + k) ? sums_[slice][i / 2][2 * (first + k) + i % 2] : 0;
        pack.store(planes + slice * c.slice_pitch() + column * c.plane_pitch() + first);
      }
    }
  }

  void turn() {
    constexpr int kStride = kConfig.axes[0].stride;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
      for (int i = 0; i < kOctets * kSums; ++i) {
        sums_[slice][i / kSums][i % kSums] =
            slice + kStride < kSlices ? sums_[slice + kStride][i / kSums][i % kSums] : 0;
      }
    }
  }

 private:
  static constexpr int kMatrices = kConfig.matrices;
  static constexpr int kSlices = kConfig.ring();
  static constexpr int kOctets = kConfig.octets();
  /// A lane has two adjacent columns for each position of its run.
  static constexpr int kSums = 2 * kConfig.run();

  float sums_[kSlices][kOctets][kSums] = {};
};

/// The steps are shared out evenly, so a block may start or end anywhere along a box's walk.
template <class T, Col2imConfig kConfig>
void col2im(const Pointers& pointers, const Col2imArguments& arguments) {
  constexpr Col2imConfig c = kConfig;
  constexpr Col2imAxis walk = c.axes[0];
  auto* const planes = reinterpret_cast<float*>(shared_memory() + c.weight_chunks() * kChunkBytes);
  const int first_step = blockIdx.x * arguments.steps_per_block;
  const int end_step = min(first_step + arguments.steps_per_block, arguments.steps);
  int turn = 0;

#pragma unroll 1
  for (int step = first_step; step < end_step;) {
    Origin box{.sample = step};
    const int skipped = arguments.cells.divmod(box.sample);
    box.at[2] = arguments.boxes[1].divmod(box.sample) * c.axes[2].advance;
    box.at[1] = arguments.boxes[0].divmod(box.sample) * c.axes[1].advance;
    const int begin = arguments.pad[0] / walk.stride + skipped;
    const int end = begin + min(arguments.cells.value - skipped, end_step - step);
    const int slices = min(end, arguments.source.extent[0]);

    // The walk starts a halo early.
    int cell = max(begin - walk.halo(), 0);
    Col2imRun<T, kConfig> run(pointers, arguments, box);
    if (cell < slices) run.load(cell);
    const Col2imGather<T, kConfig> gather(pointers, arguments, box);
    if (step == first_step) {
      for (int i = 4 * threadIdx.x; i < 2 * c.step_pitch(); i += 4 * c.threads())
        Pack<float, 4>{}.store(planes + i);
      Col2imWeights<T, kConfig>::stage(pointers, arguments);
      __syncthreads();
    }

    Col2imRing<T, kConfig> ring;
#pragma unroll 1
    for (; cell < end; ++cell, ring.turn()) {
      if (cell < slices) ring.add_products(run);
      if (cell + 1 < slices) run.load(cell + 1);
      if (cell < begin) continue;
      // Steps take turns at two sets of planes, so one barrier is enough.
      ring.write_planes(run, planes + turn);
      __syncthreads();
#pragma unroll
      for (int i = 0; i < walk.stride; ++i) {
        const int slice = cell * walk.stride + i - arguments.pad[0];
        if (within(slice, arguments.target.extent[0]))
          gather.store(planes + turn + i * c.slice_pitch(), slice);
      }
      turn = c.step_pitch() - turn;
    }
    step += end - begin;
  }
}

}  // namespace faltung::gpu::kernels
