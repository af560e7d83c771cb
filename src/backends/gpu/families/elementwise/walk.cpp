#include "backends/gpu/families/elementwise/walk.hpp"

#include <algorithm>
#include <cstdlib>

#include "support/text.hpp"

namespace faltung::gpu {

Walker::Walker(const View& from, const View::Extents& to, Strides leading) {
  const View::Extents& key = leading == &kernels::Walk::from ? from.strides : to;
  std::array order{4, 3, 2, 1, 0};
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return std::abs(key.at(a)) < std::abs(key.at(b)); });
  std::fill(std::begin(walk_.sizes), std::end(walk_.sizes), 1);
  walk_.count = from.elements();
  for (const int axis : order) {
    if (from.sizes.at(axis) == 1) continue;
    const int last = 5 - axes_;
    if (axes_ > 0 && from.strides.at(axis) == walk_.from[last] * walk_.sizes[last] &&
        to.at(axis) == walk_.to[last] * walk_.sizes[last]) {
      walk_.sizes[last] *= from.sizes.at(axis);
      continue;
    }
    walk_.sizes[last - 1] = from.sizes.at(axis);
    walk_.from[last - 1] = from.strides.at(axis);
    walk_.to[last - 1] = to.at(axis);
    ++axes_;
  }
}

int Walker::longest_run(Strides side, DType dtype, int alignment) const {
  const auto& strides = walk_.*side;
  if (strides[4] != 1) return 1;
  return dividing_power_of_two(walk_.sizes[4] | strides[0] | strides[1] | strides[2] | strides[3],
                               alignment / size_of(dtype));
}

void Walker::take_runs(int run) {
  walk_.count /= run;
  walk_.sizes[4] /= run;
  walk_.from[4] *= run;
  walk_.to[4] *= run;
}

std::string Walker::config() const {
  // Unusual walks share the widest kernel rather than each compiling its own.
  const int axes = axes_ <= 3 ? std::max(axes_, 2) : 5;
  return concat(axes, walk_.count <= kMaxBlocks ? ", unsigned" : ", Long");
}

}  // namespace faltung::gpu
