// What a thread of a depthwise backward pass does: the work of a data and a weight pass together.
#pragma once

#include "backends/gpu/families/depthwise_stencil/forward.cuh"
#include "backends/gpu/families/depthwise_stencil/weight_grad.cuh"

namespace faltung::gpu::kernels {

/// Both gradients at once, with all taps in one block. A weight and an element of y give to dx
/// where that element and x give to the weight's gradient. So the data pass's products serve for
/// both, given a tile of x, and y is read once.
template <class T, Stencil kStencil, bool kChannelsFastest>
class StencilBackward {
 public:
  static constexpr bool kReadsTiles = true;
  static constexpr bool kWritesTarget = true;

  /// A barrier must follow.
  StencilBackward(const Pointers& pointers,
                  const ThreadWork<kStencil, kChannelsFastest>& thread_work)
      : data_(pointers, thread_work), weight_(pointers, thread_work) {}

  /// A block that has one must not let `work`'s dx stand. It restarts before it works directly.
  bool has_non_finite_weight() const { return data_.has_non_finite_weight(); }
  void restart(const Pointers& pointers) { data_.restart(pointers); }
  void work_directly(const Pointers& pointers, int sample, const Point& position) {
    data_.work_directly(pointers, sample, position);
  }

  /// The target may be x's own place.
  template <class Source, class Primal, class Target>
  void work(const Source& source, const Point& origin, const Primal& x, const Target& target,
            const Point& position, const Ends& ends) {
    Tile<T, kStencil> tile{};
    typename Tile<T, kStencil>::Packs primal;
    tile.fetch(primal, x, position);
    tile.combine(primal, x, position, [&](int channel, Sum<T> element, Sum<T>, bool exists) {
      const Sum<T> value = data_.prologue()(channel, element);
      return exists || !kFusion.affine ? value : 0;
    });
    data_.work(source, origin, target, position, ends, primal,
               [&](int output, int tap, Sum<T> element) {
                 weight_.add(tap, tile.values[output], element);
               });
  }

  void finish(const Pointers& pointers) const {
    data_.finish(pointers);
    weight_.finish(pointers);
  }

 private:
  StencilForward<T, kStencil, kChannelsFastest> data_;
  StencilWeightGrad<T, kStencil, kChannelsFastest> weight_;
};

}  // namespace faltung::gpu::kernels
