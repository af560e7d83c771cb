// A tensor and its boxes, as the tensor memory accelerator (TMA) of sm_90 takes them.
#pragma once

#include <array>
#include <cstdint>

#include "backends/gpu/device/arguments.hpp"

namespace faltung::gpu {

/// The first axis is the one along memory. In shared memory a box is dense, in the same order. What
/// lies outside the tensor reads as zero, and is not written.
struct TensorMapping {
  using Tensor = void* kernels::Pointers::*;

  static constexpr int kRank = 5;
  /// The most elements that a box spans along an axis, those that it steps over included.
  static constexpr int kLongestBox = 256;
  static constexpr int kLongestStep = 8;
  static constexpr std::uint64_t kStrideLimit = std::uint64_t{1} << 40;

  Tensor tensor;
  int element_bytes;
  std::array<std::uint64_t, kRank> sizes;
  /// In bytes. All but the first are multiples of 16, and each passes all of the axis before it.
  std::array<std::uint64_t, kRank> strides;
  std::array<std::uint32_t, kRank> box;
  std::array<std::uint32_t, kRank> steps{1, 1, 1, 1, 1};  ///< Between the box's elements.
  bool swizzled = true;  ///< Over the box's first axis, which then has 32, 64 or 128 bytes.
  /// If not zero, the swizzle has this length instead. In shared memory, each run along a shorter
  /// first axis then starts a line of its own.
  int line_bytes = 0;
  bool rounds_to_tf32 = false;  ///< Whether loads round f32, which tensor cores would cut off.
  std::size_t offset = 0;       ///< The bytes from the pointer to the first element.
};

/// The driver wants more alignment than a kernel's parameter needs.
struct alignas(128) HostTensorMap : kernels::TensorMap {};

}  // namespace faltung::gpu
