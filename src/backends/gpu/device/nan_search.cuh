// Searching a window for NaN, which decides all the results of its group.
#pragma once

#include "backends/gpu/device/window_sum.cuh"

namespace faltung::gpu::kernels {

/// A bit for each of up to 32 groups, from `first_group` on, in which the window of the target's
/// position `at` holds a NaN. Each has so many channels in the source, and a thread has kInFlight
/// loads under way at a time. It clears `empty` if the window meets the source at all.
template <class T, bool kForward, int kInFlight>
unsigned groups_with_nan(const Pointers& pointers, const DeviceProblem& p, int sample,
                         const Long (&at)[3], int first_group, int groups, int channels,
                         bool& empty) {
  const Strides& from = kForward ? p.x : p.y;
  const T* const source = static_cast<const T*>(kForward ? pointers.x : pointers.y);
  const unsigned all = ~0U >> (32 - groups);
  unsigned found = 0;
  for_each_tap<kForward>(p, at, [&](const Long(&)[3], const Long(&met)[3]) {
    const T* const pixel = source + from.at(sample, first_group * channels, met);
    empty = false;
    // The groups take turns, so that each is decided after its first few channels.
    int group = 0;
#pragma unroll 1
    for (int channel = 0; channel < channels && found != all;) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const float value =
            read(pixel + (group * channels + min(channel, channels - 1)) * from.channel);
        found |= value != value ? 1U << group : 0;
        group = group + 1 == groups ? 0 : group + 1;
        channel += group == 0 ? 1 : 0;
      }
    }
    return found != all;
  });
  return found;
}

}  // namespace faltung::gpu::kernels
