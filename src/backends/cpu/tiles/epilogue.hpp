// The epilogue: all that lies between a tile's sums of products and the target. Every tuned kernel
// of the forward and data passes calls `start`, begins its sums with `bias`, keeps them at `sums`,
// and then calls `finish`, while the tile is still in the cache.
#pragma once

#include "backends/cpu/tiles/target.hpp"
#include "backends/cpu/tiles/weights.hpp"

namespace faltung::cpu {

/// Each thread has one. T is the type of the sums.
template <class T>
class Epilogue {
 public:
  Epilogue(const TargetLayout& target, const BiasLayout& bias, const Problem& problem,
           const Operands& operands)
      : target_layout_(target),
        bias_layout_(bias),
        target_(member(operands, target_of(problem))),
        bias_(problem.bias == Bias::none ? nullptr : operands.bias),
        residual_(problem.residual ? operands.residual : nullptr),
        activation_(problem.activation),
        accumulate_(problem.accumulate),
        sums_(target.elements()),
        biases_(bias.elements()) {}

  /// Puts a region's residual where the sums will be added to it.
  void start(const Region& region) const {
    if (residual_ != nullptr)
      target_layout_.load(residual_, stencil().residual, region, sums(region));
  }

  /// The bias of a region's channels, or null if the problem has none.
  [[nodiscard]] const T* bias(const Region& region) const {
    if (bias_ == nullptr) return nullptr;
    bias_layout_.transfer(region.size).load(bias_layout_.corner(bias_, region), biases_.data());
    return biases_.data();
  }

  [[nodiscard]] T* sums(const Region& region) const {
    return in_place() ? in_target<T>(region) : sums_.data();
  }
  /// In the place of `sums`, for a kernel that rounds them itself.
  template <class Element>
  [[nodiscard]] Element* in_target(const Region& region) const {
    return static_cast<Element*>(target_) + target_layout_.corner(region);
  }
  /// Whether even a kernel's first write must add to what is there.
  [[nodiscard]] bool adds() const { return residual_ != nullptr || (accumulate_ && in_place()); }

  /// Lists what is touched once the kernels are through with a region: its own part of the target,
  /// or the next one's if they write in place, and the next one's residual.
  void announce(const Region& region, const std::optional<Region>& next,
                Lookahead& lookahead) const {
    if (const std::optional<Region> written = in_place() ? next : region) {
      target_layout_.announce(target_, stencil().target, *written, lookahead);
    }
    if (residual_ != nullptr && next)
      target_layout_.announce(residual_, stencil().residual, *next, lookahead);
  }

  /// Activates a region's sums. Then it rounds and stores them, unless they are in place already.
  void finish(const Region& region) const {
    if (activation_) target_layout_.activate(sums(region), region, activation_);
    if (!in_place()) target_layout_.store(sums_.data(), target_, region, accumulate_);
  }

 private:
  [[nodiscard]] const Stencil& stencil() const { return target_layout_.stencil(); }
  [[nodiscard]] bool in_place() const { return target_layout_.in_place(); }

  const TargetLayout& target_layout_;
  const BiasLayout& bias_layout_;
  void* target_;
  void* bias_;
  void* residual_;
  Activation activation_;
  bool accumulate_;
  Scratch<T> sums_;
  Scratch<T> biases_;
};

}  // namespace faltung::cpu
