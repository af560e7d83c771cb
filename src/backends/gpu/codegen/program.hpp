// An own GPU solver is a pure function from a problem and a description of the hardware to
// programs: lists of kernel launches, as plain data. So it can be examined and compiled without a
// GPU, and execute.cpp alone talks to the driver.
#pragma once

#include <cstring>
#include <functional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "backends/gpu/codegen/recipe.hpp"
#include "backends/gpu/device/arguments.hpp"
#include "backends/gpu/device/overlap.hpp"
#include "backends/gpu/runtime/compiler.hpp"
#include "backends/gpu/runtime/hardware.hpp"
#include "backends/gpu/runtime/tensor_mapping.hpp"
#include "problem/shape.hpp"
#include "support/text.hpp"

namespace faltung::gpu {

/// The grid has one axis, of at most this many blocks.
inline constexpr int64_t kMaxBlocks = 0x7fffffff;

/// Names the instantiation `function<dtype, config>(pointers, arguments)` of a kernel template.
struct Instantiation {
  std::string_view file;  ///< Relative to src/backends/gpu.
  std::string_view function;
  std::string_view arguments;  ///< The type of the second parameter.
  DType dtype;
  std::string config;  ///< Further template arguments, as C++, or nothing.
  /// No block is larger, and registers are limited so that a multiprocessor holds this many.
  int resident_threads = 1024;
  std::string_view pointers = "Pointers";  ///< The type of the first parameter.
};

KernelSource instantiate(const Instantiation& instantiation);

struct Launch {
  KernelSource source;
  int64_t blocks = 1;
  int threads = 256;
  int shared_bytes = 0;
  std::vector<std::byte> arguments;
  /// Every launch may start before the one ahead of it has ended, and its kernel first waits for
  /// that. This says that the template does the waiting itself, after work that does not depend on
  /// the program's previous launch. A program's first launch never does.
  bool waits_itself = false;
  /// The arguments start with a TensorMap for each of these, which each run points at its tensor.
  std::vector<TensorMapping> mappings;
  /// Each run points these at their tensors too.
  std::vector<std::pair<TensorMapping::Tensor, kernels::Prefetch>> prefetches;
};

template <class Arguments>
std::vector<std::byte> as_bytes(const Arguments& arguments) {
  static_assert(std::is_trivially_copyable_v<Arguments>);
  std::vector<std::byte> bytes(sizeof(arguments));
  std::memcpy(bytes.data(), &arguments, sizeof(arguments));
  return bytes;
}

struct Program {
  std::string options;  ///< For the recipe.
  double cost = 0;      ///< Estimated seconds.
  /// What they would be with another table of costs, if they come from one (model/cost_model.hpp).
  std::function<double(const Hardware&, std::span<const double> table)> estimate;
  std::vector<Launch> launches;
  std::size_t workspace_size = 0;
  bool tf32 = false;  ///< Whether it rounds f32 operands.
  /// Whether its blocks go through the tensors together, from the first position to the last.
  bool sweeps = true;
  /// For a problem with moments or daffine. A family gives the first, which counts each channel's
  /// partials in all slices, and add_layer_merge does the rest.
  int64_t parts = 0;
  std::size_t partials_offset = 0;  ///< In the workspace.
};

/// Programs, or the reason for having none.
struct ProgramOffer {
  std::vector<Program> programs;
  std::string refusal;

  static ProgramOffer decline(std::string reason) { return {{}, std::move(reason)}; }
};

/// The problem as kernels read it.
kernels::DeviceProblem device_problem(const Problem& problem);
kernels::Strides device_strides(const Layout& layout);
kernels::TensorRef tensor_ref(const Problem& problem, Operand operand);

/// The bytes of one sum, as kernels keep it.
constexpr int sum_size(DType dtype) { return dtype == DType::f64 ? 8 : 4; }

}  // namespace faltung::gpu
