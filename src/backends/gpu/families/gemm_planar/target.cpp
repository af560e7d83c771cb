#include "backends/gpu/families/gemm_planar/target.hpp"

#include <numeric>
#include <utility>

#include "backends/gpu/codegen/mapping.hpp"
#include "backends/gpu/families/gemm_planar/config.hpp"

namespace faltung::gpu::planar {
namespace {

using kernels::kChunkBytes;

constexpr int kThreads = 256;

/// Whether a few whole rows of so many bytes make a box of whole steps. A chunk may lie in two rows
/// but not in three, and a word only in one.
bool makes_flat_boxes(int64_t bytes) {
  return bytes >= kChunkBytes && bytes % 4 == 0 &&
         std::lcm(bytes, kernels::kStepBytes) <= int64_t{kMostSteps} * kernels::kStepBytes;
}

}  // namespace

Target::Target(const Problem& problem) : problem_(problem), read_(problem) {
  if (mapping(/*flat=*/true) || mapping(/*flat=*/false)) return;
  is_copied_ = true;
  const int size = size_of(problem.dtype);
  auto& [depth, height, width] = read_.axes;
  const int64_t bytes = width.out * size;
  int unit = height.out > 1 ? 4 : kChunkBytes;
  while (unit < kChunkBytes && !makes_flat_boxes(round_up(bytes, unit))) unit *= 2;
  width.out = round_up(bytes, unit) / size;
  const int64_t slice = round_up(height.out * width.out, kChunkBytes / size);
  read_.y = {.outer = problem.groups * problem.out_channels * depth.out * slice,
             .channel = depth.out * slice,
             .spatial = {slice, width.out, 1},
             .alignment = kChunkBytes};
}

int64_t Target::copied_bytes() const {
  return is_copied_ ? read_.batch * read_.y.outer * size_of(read_.dtype) : 0;
}

std::optional<TensorMapping> Target::mapping(bool flat) const {
  Problem seen = read_;
  auto& [depth, height, width] = seen.axes;
  if (flat) {
    if (height.out == 1 || seen.y.spatial[kHeight] != width.out ||
        !makes_flat_boxes(width.out * size_of(seen.dtype))) {
      return {};
    }
    width.out *= std::exchange(height.out, 1);
    if (is_copied_) width.out = seen.y.spatial[kDepth];
  }
  std::optional<TensorMapping> mapped = mapping_of(seen, Operand::y, Channels::first);
  if (mapped && is_copied_) mapped->tensor = &kernels::Pointers::workspace;
  return mapped;
}

Launch Target::copying(int64_t offset) const {
  const kernels::PlanarAlignArguments arguments{
      .y = tensor_ref(problem_, Operand::y),
      .width = width(),
      .slice_chunks = read_.y.spatial[kDepth] * size_of(read_.dtype) / kChunkBytes,
      .depth = read_.axes[kDepth].out,
      .channels = read_.groups * read_.out_channels,
      .chunks = static_cast<int>(copied_bytes() / kChunkBytes),
      .offset = offset};
  return {.source = instantiate({"families/gemm_planar/align.cuh", "planar_align",
                                 "PlanarAlignArguments", read_.dtype}),
          .blocks = ceil_div(arguments.chunks, kThreads),
          .threads = kThreads,
          .arguments = as_bytes(arguments)};
}

}  // namespace faltung::gpu::planar
