// The one or two workers of a pass, as the kernels use them.
#pragma once

#include "backends/gpu/families/grouped_pixels/gradient.cuh"
#include "backends/gpu/families/grouped_pixels/product.cuh"
#include "backends/gpu/families/grouped_pixels/repair.cuh"

namespace faltung::gpu::kernels {

/// The whole block calls each of its functions.
template <class T, GroupedPixelsConfig kConfig>
class PixelWorkers {
 public:
  PixelWorkers(const Pointers& pointers, const GroupedPixelsArguments& arguments,
               const PixelSteps<kConfig>& steps)
      : pointers_(pointers),
        arguments_(arguments),
        steps_(steps),
        product_(pointers, arguments, steps),
        gradient_(pointers, arguments, steps) {}

  /// A barrier comes before the first call, and between any two.
  void multiply(int step) {
    if constexpr (kConfig.has_product()) product_.multiply(step);
    if constexpr (kConfig.has_gradient()) gradient_.multiply(step);
  }

  /// All results have been stored by now.
  void finish() const {
    if constexpr (kConfig.has_gradient()) {
      launch_dependents();
      __syncthreads();  // Hazard: the sums may take the place of results.
      gradient_.leave_partials();
    }
    if constexpr (kConfig.has_product() && (kConfig.is_diagonal() || kConfig.reversed)) {
      if (__syncthreads_or(product_.has_doubts())) repair_results<T>(pointers_, arguments_, steps_);
    }
  }

 private:
  struct Nobody {
    explicit Nobody(const auto&... /*arguments*/) {}
  };

  const Pointers& pointers_;
  const GroupedPixelsArguments& arguments_;
  const PixelSteps<kConfig>& steps_;
  Select<kConfig.has_product(), PixelProduct<T, kConfig>, Nobody> product_;
  Select<kConfig.has_gradient(), PixelGradient<T, kConfig>, Nobody> gradient_;
};

}  // namespace faltung::gpu::kernels
