// The vector instructions that this processor was found to have.
#pragma once

#include <cstdint>
#include <tuple>

#include "faltung/tensor.hpp"

namespace faltung::cpu {

struct Processor {
  const char* name;
  int vector_bytes;  ///< Zero where there are no vectors.
  int registers;
  bool has_bf16_dot;  ///< AVX-512's `vdpbf16ps`.

  /// Sums of this element type in one vector.
  [[nodiscard]] int lanes(DType dtype) const {
    if (vector_bytes == 0) return 1;
    return vector_bytes / (dtype == DType::f64 ? 8 : 4);
  }
};

/// The best target that Highway allows. Kernels that are looked up at the same time belong to it.
Processor current_processor();

/// For timing the AVX2 kernels on any processor. It must come before the first plan.
void forgo_avx512();

/// A kernel for each type of sum.
template <template <class> class Kernel>
using PerType = std::tuple<Kernel<float>, Kernel<double>>;

/// Offsets of the two factors of one term of a sum.
struct Step {
  std::int32_t a = 0;
  std::int32_t b = 0;
};

inline Step step_of(std::int64_t a, std::int64_t b) {
  return {static_cast<std::int32_t>(a), static_cast<std::int32_t>(b)};
}

}  // namespace faltung::cpu
