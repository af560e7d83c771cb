#include "backends/gpu/families/gemm_mma/boxes.hpp"

#include <algorithm>
#include <cmath>

#include "backends/gpu/model/even_sizes.hpp"

namespace faltung::gpu::gemm {
namespace {

/// What a position read weighs against a row of the product, in each of the rankings.
constexpr std::array kReadingWeights{0.1, 0.6, 8.0};
/// A row of a channels-first tensor starts and ends within sectors, and costs so many more columns.
constexpr double kRaggedColumns = 12;

std::set<int> sizes_within(int64_t extent, int room) {
  return even_sizes(extent, {room, room / 2, room / 3, room / 4, room / 6, room / 8, 2, 1}, room);
}

/// Rows are cut at multiples of eight or four cells, which keeps accesses aligned.
std::set<int> widths_within(int cells, int capacity) {
  std::set<int> widths;
  for (int most = capacity; most >= 8; most /= 2) {
    const int64_t size = ceil_div(cells, ceil_div(cells, most));
    for (const int64_t width : {round_up(size, 8), round_up(size, 4)}) {
      if (width <= capacity) widths.insert(static_cast<int>(std::min<int64_t>(width, cells)));
    }
  }
  return widths;
}

double cost_of(const Problem& problem, const Lowering& lowering, const Box& box, int capacity,
               double reading_weight) {
  auto jobs = static_cast<double>(ceil_div(problem.batch, box.samples));
  double read = box.samples;
  for (int a = 0; a < 3; ++a) {
    const LoweredAxis& axis = lowering.axes.at(a);
    const int fold = a == kWidth ? lowering.fold : 1;
    const double cells = box.cells.at(a);
    const double span = (axis.window * fold - 1.0) * axis.dilation + 1;
    double positions = std::min((cells - 1) * axis.step + span, cells * axis.window * fold);
    if (a == kWidth)
      positions += member(problem, lowering.source()).channel == 1 ? 1 : kRaggedColumns;
    read *= positions / axis.step;
    jobs *= std::ceil(axis.cells / cells);
  }
  // Tensor cores read eight cells at once, and those of two rows may share banks.
  const bool ragged = box.cells[kWidth] % 8 != 0 && lowering.axes[kWidth].window > 1;
  // Rows of one sample lie closer together in memory.
  const double scattered = 1 + 0.02 * std::log2(box.samples);
  return jobs * scattered * (capacity * (ragged ? 1.05 : 1) + reading_weight * read);
}

}  // namespace

std::vector<Box> good_boxes(const Problem& problem, const Lowering& lowering, int capacity) {
  std::vector<Box> boxes;
  for (const int width : widths_within(lowering.axes[kWidth].cells, capacity)) {
    for (const int height : sizes_within(lowering.axes[kHeight].cells, capacity / width)) {
      const int room = capacity / width / height;
      for (const int depth : sizes_within(lowering.axes[kDepth].cells, room)) {
        const int64_t samples = ceil_div(problem.batch, ceil_div(problem.batch, room / depth));
        boxes.push_back({static_cast<int>(samples), {depth, height, width}});
      }
    }
  }
  std::vector<Box> good;
  for (const double weight : kReadingWeights) {
    const Box best = std::ranges::min(boxes, {}, [&](const Box& box) {
      return cost_of(problem, lowering, box, capacity, weight);
    });
    if (std::ranges::find(good, best) == good.end()) good.push_back(best);
  }
  return good;
}

}  // namespace faltung::gpu::gemm
