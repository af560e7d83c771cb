#include "backends/cpu/tiles/pairing.hpp"

namespace faltung::cpu {
namespace {

/// Makes each even index of one axis stand for itself and the next.
void pair_along(Dim dim, const Layout& layout, Index& strides, ElementType& type) {
  type.partner = strides[dim];
  strides[dim] *= 2;
  // Pairs that lie side by side are ready as they are, and are read as if they were f32.
  const auto is_even = [](int64_t stride) { return stride % 2 == 0; };
  if (type.partner == 1 && layout.alignment >= 4 && std::ranges::all_of(strides, is_even)) {
    type = {DType::f32};
    for (int64_t& stride : strides) stride /= 2;
  }
}

}  // namespace

Stencil with_paired_channels(Stencil stencil, const Problem& problem) {
  const Layout& source = problem.pass == Pass::data ? problem.y : problem.x;
  pair_along(kChannel, source, stencil.source, stencil.source_type);
  pair_along(kChannel, problem.w, stencil.weights, stencil.weight_type);
  stencil.extents[kSources] /= 2;
  stencil.holds_pairs = true;
  return stencil;
}

Stencil with_paired_samples(Stencil stencil, const Problem& problem) {
  pair_along(kOuter, problem.x, stencil.source, stencil.source_type);
  pair_along(kOuter, problem.y, stencil.target, stencil.target_type);
  stencil.extents[kBatch] /= 2;
  stencil.holds_pairs = true;
  return stencil;
}

}  // namespace faltung::cpu
