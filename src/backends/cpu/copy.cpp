#include "backends/cpu/copy.hpp"

#include <algorithm>
#include <cstring>

#include "backends/cpu/threads.hpp"
#include "backends/cpu/tiles/tiling.hpp"
#include "backends/cpu/tiles/transfer.hpp"
#include "problem/definition.hpp"

namespace faltung::cpu {
namespace {

constexpr int64_t kTileElements = 8 << 10;
constexpr std::array kAxes{4, 3, 2, 1, 0};

/// Tiles that are long where either side is contiguous, so that a transpose moves whole lines.
Grid tiles_of(const Copy& copy) {
  Grid grid;
  std::ranges::copy(copy.sizes, grid.extents.begin());
  grid.tile = grid.extents;
  const auto reach = [&](int a) {
    const int64_t step =
        std::min(std::abs(strides_of(copy.from)[a]), std::abs(strides_of(copy.to)[a]));
    return (grid.tile[a] - 1) * std::max<int64_t>(step, 1);
  };
  while (grid.tile[0] * grid.tile[1] * grid.tile[2] * grid.tile[3] * grid.tile[4] > kTileElements) {
    int64_t& longest = grid.tile[std::ranges::max(kAxes, {}, reach)];
    longest = ceil_div(longest, 2);
  }
  return grid;
}

/// No vector kernel takes addresses that are not aligned to their elements.
void copy_bytes(const Copy& copy, const std::byte* from, std::byte* to) {
  const int size = size_of(copy.dtype);
  const View whole{copy.sizes, strides_of(copy.to)};
  if (strides_of(copy.from) == whole.strides && whole.min_offset() == 0 &&
      whole.max_offset() < whole.elements()) {
    std::memcpy(to, from, whole.elements() * size);
    return;
  }
  for_each_element(whole, [&](const Element& each) {
    std::memcpy(to + size * each.offset(copy.to), from + size * each.offset(copy.from), size);
  });
}

/// A tile goes through scratch, which has the order of the side that is written.
void copy_tile(const Copy& copy, const Region& tile, Elements from, Elements to, void* scratch) {
  const View::Extents read = strides_of(copy.from);
  const View::Extents written = strides_of(copy.to);
  std::array order = kAxes;
  std::ranges::sort(order, {}, [&](int a) { return std::abs(written[a]); });
  Transfer in;
  Transfer out;
  int64_t stride = 1;
  for (const int a : order) {
    in.along({tile.size[a], read[a], stride});
    out.along({tile.size[a], written[a], stride});
    stride *= tile.size[a];
    from = from + tile.first[a] * read[a];
    to = to + tile.first[a] * written[a];
  }
  in.load(from, scratch);
  out.store(scratch, to, copy.accumulate);
}

}  // namespace

CopyFunction copier_for(const Copy& copy) {
  return [copy, grid = tiles_of(copy)](const void* from, void* to, const Context& context) {
    if (std::min(copy.from.alignment, copy.to.alignment) < size_of(copy.dtype)) {
      return copy_bytes(copy, static_cast<const std::byte*>(from), static_cast<std::byte*>(to));
    }
    share_tasks(grid.count(kAxes), context, [&](Tasks& tasks) {
      const Scratch<double> scratch(kTileElements);
      while (const auto task = tasks.next()) {
        copy_tile(copy, grid.select({}, kAxes, *task), {const_cast<void*>(from), {copy.dtype}},
                  {to, {copy.dtype}}, scratch.data());
      }
    });
  };
}

}  // namespace faltung::cpu
