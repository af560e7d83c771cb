// The direct kernels take every problem. They follow the formula one product at a time, with 64-bit
// indices and no reuse beyond the caches, so they are bound by address arithmetic and are only what
// runs when nothing better applies.
#pragma once

#include "backends/gpu/device/weight_sum.cuh"
#include "backends/gpu/families/direct/config.hpp"

namespace faltung::gpu::kernels {

/// The forward or the data pass: one thread for each element, in the order in which they lie.
template <class T, bool kForward, bool kChannelsLast>
void direct(const Pointers& pointers, const DeviceProblem& p) {
  const Long channels = p.groups * (kForward ? p.out_channels : p.in_channels);
  write_element<T, kForward>(pointers, p, Long{blockIdx.x} * blockDim.x + threadIdx.x, 0, channels,
                             kChannelsLast);
}

/// The weight pass: one block for each weight and split.
template <class T>
void direct_weight(const Pointers& pointers, const DirectWeightArguments& arguments) {
  const DeviceProblem& p = arguments.problem;
  const Long share = (p.positions() + arguments.splits - 1) / arguments.splits;
  for (Long job = blockIdx.x; job < p.weights() * arguments.splits; job += gridDim.x) {
    const Weight weight = Weight::at(p, job % p.weights());
    const Long begin = job / p.weights() * share;
    const Sum<T> sum =
        weight_gradient<T>(pointers, p, weight, begin, min(begin + share, p.positions()));
    if (threadIdx.x != 0) continue;
    if (arguments.splits == 1) {
      write_gradient(weight.address<T>(pointers, p), sum, p.epilogue.accumulate);
    } else {
      static_cast<Sum<T>*>(pointers.workspace)[job] = sum;
    }
  }
}

}  // namespace faltung::gpu::kernels
