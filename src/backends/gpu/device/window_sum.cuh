// One result of the forward or the data pass, by the formula: one product at a time, with 64-bit
// indices, and with no product that the formula lacks. The direct kernel is made of this, and the
// tuned kernels fall back on it where the zeros that they fill in have met a non-finite value.
#pragma once

#include "backends/gpu/device/border.cuh"
#include "backends/gpu/device/epilogue.cuh"

namespace faltung::gpu::kernels {

template <class S>
bool is_finite(S value) {
  return value - value == 0;
}

/// Along one axis, the position that `position` meets at `tap`, or a negative number if none.
template <bool kForward>
Long partner(const DeviceProblem::Axis& axis, Long position, Long tap) {
  if constexpr (kForward) {
    const Long in = position * axis.stride + tap * axis.dilation - axis.pad;
    return in < axis.in ? in : -1;
  } else {
    const Long start = position + axis.pad - tap * axis.dilation;
    const Long out = axis.stride == 1 ? start : start / axis.stride;
    return out * axis.stride == start && out < axis.out ? out : -1;
  }
}

/// Along one axis, the taps at which a position can have a partner.
template <bool kForward>
struct Taps {
  Long begin;
  Long end;
  Long step = 1;

  Taps(const DeviceProblem::Axis& axis, Long position) {
    // The bounds on tap * dilation.
    const Long most =
        kForward ? axis.pad + axis.in - 1 - position * axis.stride : position + axis.pad;
    begin = max(most - (kForward ? axis.in - 1 : (axis.out - 1) * axis.stride), Long{0});
    end = most + 1;
    if (axis.dilation > 1) {
      begin = (begin + axis.dilation - 1) / axis.dilation;
      end = (end + axis.dilation - 1) / axis.dilation;
    } else if (!kForward && axis.stride > 1) {
      begin += (most - begin) % axis.stride;
      step = axis.stride;
    }
    end = min(end, axis.kernel);
  }
};

/// Along one axis, sets `tap` and `met` to each tap of a window and the position that it meets in
/// the source, and calls `visit` until that returns false.
template <bool kForward, int kAxis, class Visit>
bool for_each_tap_along(const DeviceProblem& p, Long position, Long& tap, Long& met,
                        const Visit& visit) {
  constexpr BorderAxis border = border_of(kAxis);
  const Long extent = p.axes[kAxis].in;
  // A border counts as part of x.
  DeviceProblem::Axis axis = p.axes[kAxis];
  axis.in += border.before + border.after;
  axis.pad -= border.before;
  const auto windows_at = [&](Long at) {
    const Taps<kForward> taps(axis, at);
#pragma unroll 1
    for (tap = taps.begin; tap < taps.end; tap += taps.step) {
      if ((met = partner<kForward>(axis, at, tap)) < 0) continue;
      if (kForward) met = unpadded(border.kind, met - border.before, extent);
      if (!visit()) return false;
    }
    return true;
  };
  if constexpr (kForward || border.kind == Border::zeros) return windows_at(position);

  // The element itself, and then each position of the border that repeats it.
#pragma unroll 1
  for (int i = -1; i < border.before + border.after; ++i) {
    const Long at = i < 0 ? position : i - border.before + (i < border.before ? 0 : extent);
    if (unpadded(border.kind, at, extent) == position && !windows_at(at + border.before))
      return false;
  }
  return true;
}

/// Calls `visit(tap, the source's position)` for each tap of a window that meets the source, until
/// it returns false.
template <bool kForward, class Visit>
void for_each_tap(const DeviceProblem& p, const Long (&at)[3], const Visit& visit) {
  Long r[3];
  Long met[3];
  for_each_tap_along<kForward, 0>(p, at[0], r[0], met[0], [&] {
    return for_each_tap_along<kForward, 1>(p, at[1], r[1], met[1], [&] {
      return for_each_tap_along<kForward, 2>(p, at[2], r[2], met[2], [&] { return visit(r, met); });
    });
  });
}

/// One element of the target, with its bias. It reads `kInFlight` channels at a time, and
/// stops early at a NaN.
template <class T, bool kForward, int kInFlight = 1>
Sum<T> window_sum(const Pointers& pointers, const DeviceProblem& p, Long n, Long channel,
                  const Long (&at)[3]) {
  const Strides& from = kForward ? p.x : p.y;
  const Long summed_channels = kForward ? p.in_channels : p.out_channels;
  const Long own_channels = kForward ? p.out_channels : p.in_channels;
  const Long first_summed = channel / own_channels * summed_channels;
  const T* const source = static_cast<const T*>(kForward ? pointers.x : pointers.y);
  const T* const w = static_cast<const T*>(pointers.w) +
                     (kForward ? channel * p.w.outer
                               : first_summed * p.w.outer + channel % own_channels * p.w.channel);
  const Long w_stride = kForward ? p.w.channel : p.w.outer;

  BlockedSum<Sum<T>> sum;
  for_each_tap<kForward>(p, at, [&](const Long(&r)[3], const Long(&met)[3]) {
    const T* const pixel = source + from.at(n, first_summed, met);
    const T* const tap = w + p.w.at(0, 0, r);
#pragma unroll 1
    for (Long c = 0; c < summed_channels; c += kInFlight) {
      Sum<T> products = 0;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const Long read_at = min(c + i, summed_channels - 1);
        const Sum<T> product =
            read(pixel + read_at * from.channel) * read(tap + read_at * w_stride);
        products += read_at == c + i ? product : 0;
      }
      sum.add(products);
      if (sum.block != sum.block) return false;
    }
    return true;
  });
  sum.add(Epilogue<T>(pointers, p.epilogue).bias(channel));
  return sum.total();
}

/// Writes the element with this index among those of `count` channels of the target, from `first`
/// on. False if the index is past the end.
template <class T, bool kForward>
bool write_element(const Pointers& pointers, const DeviceProblem& p, Long index, Long first,
                   Long count, bool channels_last) {
  Long channel = channels_last ? divmod(index, count) : 0;
  Long at[3];
#pragma unroll
  for (int a = 2; a >= 0; --a) at[a] = divmod(index, kForward ? p.axes[a].out : p.axes[a].in);
  if (!channels_last) channel = divmod(index, count);
  const Long n = index;
  if (n >= p.batch) return false;

  const Strides& to = kForward ? p.y : p.x;
  T* const target = static_cast<T*>(kForward ? pointers.y : pointers.x);
  Epilogue<T>(pointers, p.epilogue)
      .store(target + to.at(n, first + channel, at),
             window_sum<T, kForward>(pointers, p, n, first + channel, at));
  return true;
}

/// A block's share of the data pass for `count` channels, which `splits` blocks do together.
///
/// Tuned kernels read zeros beyond the ends of y. A non-finite weight would turn those into NaN, in
/// parts of x that it does not touch, so blocks that find one call this in place of their own work.
template <class T>
void data_pass_directly(const Pointers& pointers, const DeviceProblem& p, int first, int count,
                        int split, int splits) {
  Long index = Long{split} * blockDim.x + threadIdx.x;
  while (write_element<T, false>(pointers, p, index, first, count, p.x.channel == 1)) {
    index += Long{splits} * blockDim.x;
  }
}

}  // namespace faltung::gpu::kernels
