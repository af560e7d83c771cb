// The part of cuBLASLt that faltung uses, declared here so that building needs no toolkit. The
// signatures and values are those of cublasLt.h in CUDA 13.0.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "backends/gpu/cublaslt/matrices.hpp"
#include "backends/gpu/runtime/device.hpp"
#include "faltung/solver.hpp"

namespace faltung::gpu::cublaslt {

/// Such as "cuBLASLt 13.1.0". Throws Error if it cannot be loaded.
std::string version();

// NOLINTNEXTLINE(performance-enum-size): it is passed as a C enum.
enum class Knob {
  kind = 0,
  tile = 1,
  splits = 2,
  swizzle = 4,
  custom = 5,
  stages = 6,
  cluster = 8
};

/// One kernel, as the heuristics return it.
struct Algorithm {
  std::array<std::uint64_t, 8> opaque;
  std::size_t workspace_size;
  int status;
  float waves;
  std::array<int, 4> reserved;

  [[nodiscard]] int operator[](Knob knob) const;
};

/// A product of bf16 or f16 matrices, with sums in f32. Copies share the descriptors, and any
/// thread may use them. Failures throw Error.
class Multiplication {
 public:
  Multiplication(const Gpu& gpu, const Problem& problem, const Product& product);

  /// The heuristics' favourites, among those whose partial sums stay in f32.
  [[nodiscard]] std::vector<Algorithm> algorithms(int most, std::size_t most_workspace) const;
  [[nodiscard]] Executable executable(const Algorithm& algorithm) const;

 private:
  using Descriptor = std::shared_ptr<void>;

  const Gpu* gpu_;
  Product product_;
  int alignment_;
  float beta_;
  Descriptor operation_;
  Descriptor left_;
  Descriptor right_;
  Descriptor result_;
};

}  // namespace faltung::gpu::cublaslt
