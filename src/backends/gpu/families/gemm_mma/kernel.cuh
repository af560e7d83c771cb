// Implicit GEMM on tensor cores: bf16, f16 and TF32; any rank, stride, dilation and groups; either
// layout on either side. config.hpp says how a convolution becomes a product.
//
// Blocks are persistent. Producer warpgroups load k-tiles and consumer warpgroups multiply them
// (see device/pipeline.cuh), so loading never waits for a product or an epilogue. Wide layers are
// bound by the tensor cores, narrow ones by shared memory, and thin and grouped ones by global
// memory.
#pragma once

#include "backends/gpu/families/gemm_mma/forward.cuh"
#include "backends/gpu/families/gemm_mma/weight_grad.cuh"

namespace faltung::gpu::kernels {

template <class T, GemmConfig kConfig, template <class, GemmConfig> class Worker>
void gemm(const Pointers& pointers, const GemmArguments& arguments) {
  run_pipeline<kConfig.pipeline>(Worker<T, kConfig>(pointers, arguments));
}

}  // namespace faltung::gpu::kernels
