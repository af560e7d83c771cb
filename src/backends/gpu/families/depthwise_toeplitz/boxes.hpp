// How a Toeplitz kernel's boxes lie in shared memory, and how its threads move them.
#pragma once

#include <optional>

#include "backends/gpu/families/depthwise_toeplitz/config.hpp"
#include "backends/gpu/runtime/hardware.hpp"
#include "backends/gpu/runtime/tensor_mapping.hpp"
#include "problem/shape.hpp"

namespace faltung::gpu::toeplitz {

/// The axis along which the operand's elements are adjacent, if a box can be filled along that.
std::optional<kernels::BoxAxis> adjacent_axis(const Problem& problem, Operand operand);

/// The most columns in one access to the operand, if a box starts on a multiple of them.
int widest_run(const Problem& problem, Operand operand);

/// Given the boxes' extents, these set their strides, then their units, and then their threads.
void pad_boxes(kernels::ToeplitzConfig& config);
void set_units(kernels::ToeplitzConfig& config, const Problem& problem);
void spread_threads(kernels::ToeplitzConfig& config);

/// Whether the TMA can move the problem's boxes at all, and whether it can move these.
bool suits_tma(const Problem& problem, const Hardware& hardware);
bool suits_tma(const kernels::ToeplitzConfig& config);
/// In place of those three.
void interleave_boxes(kernels::ToeplitzConfig& config);
TensorMapping mapping_of(const kernels::SmemPlanes& planes, const Problem& problem,
                         Operand operand);

/// Whether every offset within a box, in bytes, fits 32 bits.
bool is_compact(const kernels::ToeplitzConfig& config, const Problem& problem);

}  // namespace faltung::gpu::toeplitz
