#include "cli/floor.hpp"

#include <algorithm>

#include "planner/testbed.hpp"
#include "problem/shape.hpp"
#include "support/text.hpp"

namespace faltung::cli {
namespace {

double seconds_of_best_plan(const Problem& problem, const Target& target) {
  const Policy policy{.math = {.tf32 = target.policy.math.tf32, .transforms = false}};
  const auto plan = Planner::global().plan(problem, target.device, policy, target.context);
  return Testbed(problem, target.device, target.context).time(*plan).seconds;
}

/// The share of an axis's products that meet x, and not the padding.
double share_inside(const Axis& axis) {
  double inside = 0;
  for (int64_t tap = 0; tap < axis.kernel; ++tap) {
    const int64_t shift = axis.pad - tap * axis.dilation;
    const int64_t first = std::max<int64_t>(ceil_div(shift, axis.stride), 0);
    const int64_t end = std::min(ceil_div(axis.in + shift, axis.stride), axis.out);
    inside += static_cast<double>(std::max<int64_t>(end - first, 0));
  }
  return inside / static_cast<double>(axis.kernel) / static_cast<double>(axis.out);
}

}  // namespace

double floor_seconds(const Problem& problem, const Target& target) {
  if (is_empty(problem)) return 0;
  // A depthwise layer of one tap is a copy, and a pointwise layer a matrix product.
  const int batch = target.device.kind == Device::Kind::cpu ? 1 : 16;
  const Problem copy =
      parse_problem(concat("forward f32 n=", batch, " g=256 in=256x256 out=256x256 kernel=1"));
  const Problem product = parse_problem(
      concat("forward ", to_string(problem.dtype), " n=", batch, " c=", batch > 1 ? 4096 : 512,
             " k=", batch > 1 ? 4096 : 512, " in=32x32 out=32x32 kernel=1 x=last w=last y=last"));

  double products = multiply_adds(problem);
  for (const Axis& axis : problem.axes) products *= share_inside(axis);
  return std::max(bytes_moved(problem) / bytes_moved(copy) * seconds_of_best_plan(copy, target),
                  products / multiply_adds(product) * seconds_of_best_plan(product, target));
}

}  // namespace faltung::cli
