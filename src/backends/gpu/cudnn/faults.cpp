#include "backends/gpu/cudnn/faults.hpp"

#include <algorithm>

#include "backends/gpu/vendor.hpp"
#include "core/shape.hpp"

namespace faltung::gpu::cudnn {
namespace {

/// Narrow groups share a tile of up to this many channels.
constexpr int64_t kWidestTile = 128;

}  // namespace

std::string known_fault(const Problem& problem) {
  if (problem.pass != Pass::weight) return {};
  const int64_t width = problem.in_channels;
  if (width == 1 && size_of(problem.dtype) == 2) {
    return "its 16-bit weight gradients of single channels are not accurate enough";
  }
  if (problem.groups > 1 && width > 1 && width <= kWidestTile / 2 &&
      problem.groups * width % kWidestTile != 0) {
    return "it can write outside w where narrow groups leave a tile part empty";
  }
  return {};
}

bool is_trusted(Method method, const Problem& problem) {
  if (method.transform && problem.dtype != DType::f32) return false;

  // Winograd's weight gradient for 5x5 is off by up to 5e-4, and no note says so.
  const bool wide = std::ranges::any_of(problem.axes, [](const Axis& a) { return a.kernel > 3; });
  if (method.transform && wide && problem.pass == Pass::weight) return false;

  // The older engines sum the wrong elements unless the padding is symmetric. The 16-bit ones on
  // tensor cores have passed, and the pieces of a split weight pass need them.
  return std::ranges::all_of(problem.axes, vendor::is_symmetric) ||
         (method.tensor_cores && size_of(problem.dtype) == 2);
}

}  // namespace faltung::gpu::cudnn
