// Mending the results that zero times a non-finite value has made NaN. A block does this at its
// end, when its registers are free, by looking through all that it has stored.
#pragma once

#include "backends/gpu/device/window_sum.cuh"
#include "backends/gpu/families/grouped_pixels/steps.cuh"

namespace faltung::gpu::kernels {

/// For one vector of the target. A NaN is right as it is if its own channel has one in the middle
/// of its window, and in an overflowed step that is nearly all of them. The rest are written again
/// by the formula.
template <class T, GroupedPixelsConfig kConfig>
void repair_vector(const Pointers& pointers, const GroupedPixelsArguments& arguments,
                   const Origin& at) {
  constexpr GroupedPixelsConfig c = kConfig;
  using Vector = Pack<T, c.vector>;
  Origin middle = at;
  bool has_middle = c.is_diagonal();
#pragma unroll
  for (int a = 0; a < 3; ++a) {
    const PixelAxis axis = c.axes[a];
    middle.at[a] = at.at[a] * axis.stride + arguments.start[a] + axis.kernel / 2 * axis.dilation;
    has_middle &= within(middle.at[a], arguments.source.extent[a]);
  }
  T* const place = target_of<T, kConfig>(pointers) + arguments.target.offset(at);
  const Vector stored = Vector::load(place);
  Vector met{};
  if (has_middle)
    met = Vector::load(source_of<T, kConfig>(pointers) + arguments.source.offset(middle));

  unsigned open = 0;
#pragma unroll
  for (int i = 0; i < c.vector; ++i)
    open |= stored[i] != stored[i] && met[i] == met[i] ? 1U << i : 0;
#pragma unroll 1
  for (; open != 0; open &= open - 1) {
    const int i = __ffs(static_cast<int>(open)) - 1;
    Epilogue<T>(pointers, arguments.problem.epilogue, false)
        .store(place + i,
               window_sum<T, !c.reversed>(pointers, arguments.problem, at.sample, at.channel + i,
                                          {at.at[0], at.at[1], at.at[2]}));
  }
}

template <class T, GroupedPixelsConfig kConfig>
void repair_results(const Pointers& pointers, const GroupedPixelsArguments& arguments,
                    const PixelSteps<kConfig>& steps) {
  constexpr PixelBox box = kConfig.target();
  constexpr unsigned kVectors = box.chunks * kOctet / kConfig.vector;
  const PixelTensor& target = arguments.target;
#pragma unroll 1
  for (int step = 0; step < steps.count; ++step) {
    const Origin origin = steps.target_origin(steps.at(step), kConfig.axes[0].kernel - 1);
    if (!within(origin.at[0], target.extent[0])) continue;
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < box.rows * box.columns * kVectors; i += kConfig.threads()) {
      Origin at = origin;
      at.channel += i % kVectors * kConfig.vector;
      at.at[1] += i / kVectors / box.columns;
      at.at[2] += i / kVectors % box.columns;
      if (at.channel < target.channels && at.at[1] < target.extent[1] &&
          at.at[2] < target.extent[2])
        repair_vector<T, kConfig>(pointers, arguments, at);
    }
  }
}

}  // namespace faltung::gpu::kernels
