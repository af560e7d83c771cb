// Implicit GEMM on tensor cores: bf16, f16 and TF32; any rank, stride, dilation and groups; either
// layout on either side. gemm.hpp says how a convolution becomes a product.
//
// A block stays for many jobs. Its producers fill a ring of panels, and its consumers multiply
// them, so loading never waits for a product or an epilogue. Wide layers are bound by the tensor
// cores, narrow ones by shared memory, and thin and grouped ones by global memory.
#pragma once

#include "gemm_correlator.cuh"
#include "gemm_gradient.cuh"

namespace faltung::gpu::kernels {

template <class T, Gemm kGemm, template <class, Gemm> class Worker>
void gemm(const Pointers& pointers, const GemmArguments& arguments) {
  run_crew<kGemm.crew>(Worker<T, kGemm>(pointers, arguments));
}

}  // namespace faltung::gpu::kernels
