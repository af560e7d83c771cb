// Kernels that touch each element once, and so are bound by memory: copying between any two
// layouts, gathering sequences, filling with a bias, and summing channels. Each thread moves packs
// of kRun elements that are adjacent along the walk's fastest axis.
#pragma once

#include "backends/gpu/device/epilogue.cuh"
#include "backends/gpu/families/elementwise/config.hpp"

namespace faltung::gpu::kernels {

struct Offsets {
  Long from = 0;
  Long to = 0;
};

/// Where a step of a walk leads. Only the last kAxes axes are in use, and Index holds their count.
template <int kAxes, class Index>
Offsets locate(const Walk& walk, Long step) {
  Offsets offsets;
  auto rest = static_cast<Index>(step);
#pragma unroll
  for (int a = 4; a >= 5 - kAxes; --a) {
    const auto size = static_cast<Index>(walk.sizes[a]);
    const Long digit = a == 5 - kAxes ? rest : rest % size;
    rest /= size;
    offsets.from += digit * walk.from[a];
    offsets.to += digit * walk.to[a];
  }
  return offsets;
}

inline Long global_thread() { return Long{blockIdx.x} * blockDim.x + threadIdx.x; }

/// Writes x to y, or adds it. x may be less aligned, and is read in pieces of kPiece elements.
template <class T, int kAxes, class Index, int kRun, int kPiece, bool kAccumulate>
void copy(const Pointers& pointers, const Walk& walk) {
  if (global_thread() >= walk.count) return;
  const Offsets at = locate<kAxes, Index>(walk, global_thread());
  T* const target = static_cast<T*>(pointers.y) + at.to;
  struct {
    Pack<T, kPiece> pieces[kRun / kPiece];
  } source;
#pragma unroll
  for (int i = 0; i < kRun / kPiece; ++i) {
    source.pieces[i] =
        Pack<T, kPiece>::load(static_cast<const T*>(pointers.x) + at.from + i * kPiece);
  }
  auto pack = __builtin_bit_cast(Pack<T, kRun>, source);
  if constexpr (kAccumulate) {
    const auto old = Pack<T, kRun>::load(target);
    Sum<T> sums[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) sums[i] = old[i] + pack[i];
    pack = Pack<T, kRun>::of(sums);
  }
  pack.store(target);
}

/// A plain copy one byte at a time, for addresses that are not aligned to their elements.
template <class T, int kAxes, class Index>
void copy_bytes(const Pointers& pointers, const Walk& walk) {
  struct Bytes {
    char bytes[sizeof(T)];
  };
  if (global_thread() >= walk.count) return;
  const Offsets at = locate<kAxes, Index>(walk, global_thread());
  static_cast<Bytes*>(pointers.y)[at.to] = static_cast<const Bytes*>(pointers.x)[at.from];
}

/// One thread for each element of y. All addresses are multiples of kAlignment.
template <class T, int kAlignment>
void gather(const Pointers& pointers, const GatherArguments& arguments) {
  struct alignas(kAlignment) Bytes {
    char bytes[sizeof(T)];
  };
  Long row = global_thread();
  if (row >= arguments.count) return;
  Long channel = arguments.channels_last ? divmod(row, arguments.sizes[1]) : 0;
  Long at[3];
#pragma unroll
  for (int a = 2; a >= 0; --a) at[a] = divmod(row, arguments.sizes[2 + a]);
  if (!arguments.channels_last) channel = divmod(row, arguments.sizes[1]);
  Bytes& target = static_cast<Bytes*>(pointers.y)[arguments.y.at(row, channel, at)];

  SequenceMap map = arguments.map;
  map.segments.offsets = static_cast<const int*>(pointers.segments);
  const SequenceMap::Source source = map.source_of(row, at[arguments.axis]);
  at[arguments.axis] = source.position;
  if (source.from == SequenceMap::Source::From::tensor) {
    target = static_cast<const Bytes*>(pointers.x)[arguments.x.at(source.row, channel, at)];
  } else if (source.from == SequenceMap::Source::From::history) {
    target =
        static_cast<const Bytes*>(pointers.history)[arguments.history.at(source.row, channel, at)];
  } else {
    target = {};
  }
}

/// Writes or adds the bias, or zero. A pack spans channels if kAcrossChannels, else lies in one.
template <class T, int kAxes, class Index, int kRun, bool kAcrossChannels,
          void* Pointers::* kTarget>
void fill(const Pointers& pointers, const FillArguments& arguments) {
  if (global_thread() >= arguments.walk.count) return;
  const Offsets at = locate<kAxes, Index>(arguments.walk, global_thread());
  const Epilogue<T> epilogue(pointers, arguments.epilogue);
  Sum<T> sums[kRun];
#pragma unroll
  for (int i = 0; i < kRun; ++i) sums[i] = epilogue.bias(at.from + (kAcrossChannels ? i : 0));
  epilogue.template store<kRun>(static_cast<T*>(pointers.*kTarget) + at.to, sums);
}

/// A block sums one split of a few channels. Its fastest lanes go along memory: across channels if
/// kAcrossChannels, else along one channel's elements.
template <class T, int kAxes, class Index, int kRun, bool kAcrossChannels,
          void* Pointers::* kSource>
void channel_sum(const Pointers& pointers, const ChannelSumArguments& arguments) {
  constexpr int kChannels = kAcrossChannels ? kRun : 1;  // For each thread.
  constexpr int kInFlight = 4;
  const int lanes = blockDim.x / arguments.channel_lanes;
  const int lane = threadIdx.x / arguments.channel_lanes;
  const Long per_block = arguments.channel_lanes * kChannels;
  Long split = blockIdx.x;
  const Long channel = divmod(split, (arguments.channels + per_block - 1) / per_block) * per_block +
                       threadIdx.x % arguments.channel_lanes * kChannels;
  const Long share = (arguments.walk.count + arguments.splits - 1) / arguments.splits;
  const Long end =
      channel < arguments.channels ? min((split + 1) * share, arguments.walk.count) : 0;
  const T* const source = static_cast<const T*>(pointers.*kSource);

  BlockedSum<Sum<T>> sums[kChannels];
  for (Long step = split * share + lane; step < end; step += kInFlight * lanes) {
    Pack<T, kRun> packs[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (step + i * lanes >= end) continue;
      const Long at = locate<kAxes, Index>(arguments.walk, step + i * lanes).from;
      packs[i] = Pack<T, kRun>::load(source + channel * arguments.channel_stride + at);
    }
    Sum<T> partial[kChannels] = {};
#pragma unroll
    for (int i = 0; i < kInFlight * kRun; ++i) partial[i % kChannels] += packs[i / kRun][i % kRun];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) sums[c].add(partial[c]);
  }

#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    const Sum<T> sum = sum_over_lanes(sums[c].total(), lane, lanes, arguments.channel_lanes);
    if (lane != 0 || channel >= arguments.channels) continue;
    if (arguments.splits == 1) {
      T* const bias = static_cast<T*>(pointers.bias);
      write_gradient(bias + (channel + c) * arguments.bias_stride, sum, arguments.accumulate);
    } else {
      static_cast<Sum<T>*>(pointers.workspace)[split * arguments.channels + channel + c] = sum;
    }
  }
}

}  // namespace faltung::gpu::kernels
