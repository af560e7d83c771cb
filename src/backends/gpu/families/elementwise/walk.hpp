// Ordering and merging a tensor's axes for the elementwise kernels.
#pragma once

#include <string>

#include "backends/gpu/codegen/program.hpp"
#include "backends/gpu/families/elementwise/config.hpp"

namespace faltung::gpu {

/// Up to five axes, each with a stride in what is read and in what is written.
class Walker {
 public:
  using Strides = kernels::Long (kernels::Walk::*)[5];

  /// Sorts the axes by their strides on the `leading` side, and merges those that both sides allow.
  Walker(const View& from, const View::Extents& to, Strides leading);

  /// The longest pack, within `alignment` bytes, that the fastest axis allows on one side.
  [[nodiscard]] int longest_run(Strides side, DType dtype, int alignment) const;
  /// Makes each step of the fastest axis cover `run` elements.
  void take_runs(int run);

  [[nodiscard]] const kernels::Walk& walk() const { return walk_; }
  /// The template arguments that the kernels share: the axes in use, and the index type.
  [[nodiscard]] std::string config() const;

 private:
  kernels::Walk walk_{};
  int axes_ = 0;
};

}  // namespace faltung::gpu
