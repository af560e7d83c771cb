// How the TMA reads y in the weight pass: where it lies if that is aligned, and otherwise from a
// copy in the workspace.
#pragma once

#include <optional>

#include "backends/gpu/codegen/program.hpp"

namespace faltung::gpu::planar {

/// A box of y is one k-tile, whose steps are unrolled.
inline constexpr int kMostSteps = 16;

class Target {
 public:
  explicit Target(const Problem& problem);

  /// Zero if there is no copy.
  [[nodiscard]] int64_t copied_bytes() const;
  /// Of a row as it is read, which in a copy may end in zeros.
  [[nodiscard]] int64_t width() const { return read_.axes[kWidth].out; }

  /// If it is `flat`, each slice is one row. The box is left to the caller.
  [[nodiscard]] std::optional<TensorMapping> mapping(bool flat) const;
  /// Writes the copy so many bytes into the workspace.
  [[nodiscard]] Launch copying(int64_t offset) const;

 private:
  const Problem& problem_;
  Problem read_;  ///< With y as it is read.
  bool is_copied_ = false;
};

}  // namespace faltung::gpu::planar
