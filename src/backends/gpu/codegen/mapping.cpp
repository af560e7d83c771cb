#include "backends/gpu/codegen/mapping.hpp"

namespace faltung::gpu {

std::optional<TensorMapping> mapping_of(const Problem& problem, Operand operand,
                                        Channels channels) {
  constexpr int kAlignment = 16;
  const View shape = view(problem, operand);
  const auto order =
      channels == Channels::last ? std::array{1, 4, 3, 2, 0} : std::array{4, 3, 2, 1, 0};
  const int size = size_of(problem.dtype);
  TensorMapping mapping{
      .tensor = operand == Operand::x ? &kernels::Pointers::x : &kernels::Pointers::y,
      .element_bytes = size};
  if (shape.strides.at(order[0]) != 1 || member(problem, operand).alignment < kAlignment) return {};
  int64_t covered = size;
  for (int i = 0; i < TensorMapping::kRank; ++i) {
    const int64_t extent = shape.sizes.at(order.at(i));
    const int64_t stride = extent > 1 ? shape.strides.at(order.at(i)) * size : covered;
    if (stride < covered || static_cast<std::uint64_t>(stride) >= TensorMapping::kStrideLimit ||
        (i > 0 ? stride : stride * extent) % kAlignment != 0) {
      return {};
    }
    mapping.sizes.at(i) = extent;
    mapping.strides.at(i) = stride;
    covered = stride * extent;
  }
  return mapping;
}

}  // namespace faltung::gpu
