// The causal family's kernels that have a thread for each result.
#pragma once

#include "backends/gpu/families/causal/formula.cuh"
#include "problem/decode.hpp"

namespace faltung::gpu::kernels {

/// Adds up the partial sums of the backward kernel's blocks.
template <class T, bool kIsFused>
void causal_reduce(const Pointers& pointers, const CausalArguments& arguments) {
  const Long sums = Long{arguments.taps + 1} * arguments.channels;
  const Long index = Long{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index >= sums) return;
  grid_dependency_wait();
  BlockedSum<Sum<T>> sum;
#pragma unroll 8
  for (Long part = 0; part < arguments.parts; ++part) {
    sum.add(static_cast<const Sum<T>*>(pointers.workspace)[part * sums + index]);
  }
  Long tap = index;
  const Long channel = divmod(tap, arguments.channels);
  if (tap < arguments.taps ? !arguments.has_dw : !arguments.has_db) return;
  T* const target =
      tap < arguments.taps
          ? static_cast<T*>(kIsFused ? pointers.dw : pointers.w) + arguments.dw.at(0, channel, tap)
          : static_cast<T*>(kIsFused ? pointers.db : pointers.bias) + channel * arguments.db_stride;
  write_gradient(target, sum.total(), /*accumulate=*/false);
}

/// The history's gradient.
template <class T, ActivationKind kActivation>
void causal_history(const Pointers& pointers, const CausalArguments& arguments) {
  Long row = Long{blockIdx.x} * blockDim.x + threadIdx.x;
  const auto channel = static_cast<int>(divmod(row, arguments.channels));
  const auto position = static_cast<int>(divmod(row, arguments.taps - 1));
  if (row >= Long{arguments.batch} * arguments.segments) return;
  SegmentCursor segment(pointers, arguments);
  segment.select(static_cast<int>(row % arguments.segments));
  const CausalFormula<T> formula(pointers, arguments, static_cast<int>(row / arguments.segments),
                                 channel);
  Sum<T> sum = 0;
#pragma unroll 1
  for (int i = 0; i <= position && segment.start + i < segment.end; ++i) {
    sum +=
        formula.weight(position - i) * formula.template dz<kActivation>(segment, segment.start + i);
  }
  void* const dhistory = kActivation != ActivationKind::none ? pointers.dhistory : pointers.history;
  write_gradient(static_cast<T*>(dhistory) + arguments.dhistory.at(row, channel, position), sum,
                 /*accumulate=*/false);
}

/// A decoding step, with a thread for each channel of each sample.
template <class T>
void causal_decode(const DecodePointers& pointers, const Decode& step) {
  Long sample = Long{blockIdx.x} * blockDim.x + threadIdx.x;
  const Long channel = divmod(sample, step.channels);
  if (sample >= step.batch) return;
  const auto row_in = [&](void* tensor, const Decode::Strides& strides, Long row) {
    return static_cast<T*>(tensor) + row * strides.outer + channel * strides.channel;
  };
  const T* const x = row_in(pointers.x, step.x, sample);
  const T* const w = row_in(pointers.w, step.w, 0);
  T* const y = row_in(pointers.y, step.y, sample);
  const Long row = step.row_of(pointers, sample);
  if (row < 0) {
    for (Long t = 0; t < step.length; ++t) y[t * step.y.position] = {};
    return;
  }

  T* const state = row_in(pointers.state, step.state, row);
  const Long held = step.state_length;
  const Long oldest = step.oldest(pointers, sample);
  // Positions count from x's first. The state has the `held` before that.
  const auto input = [&](Long t) -> const T* {
    if (t >= 0) return x + t * step.x.position;
    return state + (oldest + t < 0 ? oldest + t + held : oldest + t) * step.state.position;
  };
  const Sum<T> bias = pointers.bias == nullptr
                          ? 0
                          : read(static_cast<const T*>(pointers.bias) + channel * step.bias_stride);
  for (Long t = 0; t < step.length; ++t) {
    Sum<T> z = bias;
    for (Long k = 0; k < step.taps; ++k)
      z += read(w + k * step.w.position) * read(input(t + 1 - step.taps + k));
    if (step.silu) z = activate<ActivationKind::silu>(z, z);
    Pack<T, 1>::of(&z).store(y + t * step.y.position);
  }

  if (pointers.counts == nullptr) {
    for (Long i = 0; i < held; ++i) state[i * step.state.position] = *input(step.length - held + i);
    return;
  }
  for (Long t = max(step.length - held, Long{0}); t < step.length; ++t) {
    state[(oldest + t) % held * step.state.position] = *input(t);
  }
}

}  // namespace faltung::gpu::kernels
