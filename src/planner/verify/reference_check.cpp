#include "planner/verify/reference_check.hpp"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "problem/accuracy.hpp"
#include "problem/definition.hpp"

namespace faltung {
namespace {

/// The relative error of fewer values says more about cancellation than about a kernel.
constexpr int64_t kMinResults = 8;
/// What finding one result costs besides its products, in multiply-adds.
constexpr double kCostOfResult = 100;
constexpr int64_t kMaxRuns = 256;
/// Elements that are no further apart than this come from the device in one copy.
constexpr int64_t kWidestGap = 4096;
constexpr std::size_t kMostInOneCopy = 1024;

/// Those of a view's elements that are affordable, by rising offset.
std::vector<Element> sample_of(const View& shape, const Layout& layout, double affordable) {
  const int64_t all = shape.elements();
  const int64_t count =
      affordable >= static_cast<double>(all)
          ? all
          : std::min(std::max(static_cast<int64_t>(affordable), kMinResults), all);
  std::array<std::size_t, 5> axes{0, 1, 2, 3, 4};
  std::ranges::sort(axes, {}, [&](std::size_t axis) { return std::abs(shape.strides[axis]); });

  std::vector<Element> sample;
  const int64_t runs = std::min(count, kMaxRuns);
  for (int64_t i = 0; i < count; ++i) {
    // The elements that are left out are shared evenly among the gaps between runs.
    const int64_t run = i * runs / count;
    const int64_t gaps = std::max<int64_t>(runs - 1, 1);
    int64_t index = i + (all - count) / gaps * run + (all - count) % gaps * run / gaps;
    View::Extents at{};
    for (const std::size_t axis : axes) {
      at[axis] = index % shape.sizes[axis];
      index /= shape.sizes[axis];
    }
    sample.push_back({at[0], at[1], {at[2], at[3], at[4]}});
  }
  std::ranges::sort(sample, {}, [&](const Element& element) { return element.offset(layout); });
  return sample;
}

void append_values(const ScratchTensor& tensor, std::span<const int64_t> offsets,
                   std::vector<double>& values) {
  while (!offsets.empty()) {
    std::size_t count = 1;
    const std::size_t most = std::min(offsets.size(), kMostInOneCopy);
    while (count < most && offsets[count] - offsets[count - 1] <= kWidestGap) ++count;
    const int64_t first = offsets.front();
    const std::vector<double> stretch =
        tensor.read(tensor.place_of(first), offsets[count - 1] - first + 1);
    for (const int64_t offset : offsets.first(count)) values.push_back(stretch[offset - first]);
    offsets = offsets.subspan(count);
  }
}

/// The moments and `daffine` are held against the result as the plan has left it, since working a
/// whole channel out again would take too long. For the same reason only one column is checked.
double error_of_rows(const Problem& problem, Operand rows, const Testbed& testbed) {
  const int64_t columns = view(problem, rows).sizes[1];
  if (columns == 0) return 0;
  const auto offsets_in = [&](Operand tensor) {
    return offsets_in_column(view(problem, tensor), slices(problem, rows), columns - 1);
  };
  const Operand result = rows == Operand::moments ? written(problem) : Gradients(problem.pass).x;
  const std::vector<int64_t> offsets = offsets_in(result);
  std::vector<std::size_t> order(offsets.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t i) { return offsets[i]; });
  const auto ordered = [&](const std::vector<int64_t>& all) {
    std::vector<int64_t> sorted;
    sorted.reserve(order.size());
    for (const std::size_t i : order) sorted.push_back(all[i]);
    return sorted;
  };

  std::vector<double> results;
  append_values(testbed.tensor(result), ordered(offsets), results);
  std::vector<double> found;
  append_values(testbed.tensor(rows), std::array{columns - 1, 2 * columns - 1}, found);
  if (rows == Operand::moments) return relative_error(found, moments_of(results));

  std::vector<double> x;
  for (const int64_t offset : ordered(offsets_in(primal_of(problem)))) {
    x.push_back(testbed.tensor(primal_of(problem)).initial(offset));
  }
  // Two sums may cancel by chance, so they are measured against the size of their terms too.
  found.push_back(
      std::sqrt(std::inner_product(results.begin(), results.end(), results.begin(), 0.0)));
  const auto [scale, shift] = affine_gradient_of(results, x);
  return relative_error(found, std::array{scale, shift, found.back()});
}

}  // namespace

ReferenceCheck::ReferenceCheck(const Problem& problem, Device device, const Context& context,
                               double multiply_adds)
    : testbed_(problem, device, context) {
  const Definition definition(problem, [&](Operand operand, int64_t offset) {
    return testbed_.tensor(operand).initial(offset);
  });
  const double affordable =
      multiply_adds / (kCostOfResult + static_cast<double>(most_terms(problem)));
  for (const Operand operand : kOperands) {
    if (!is_written(problem, operand) || is_pair_of_rows(operand)) continue;
    auto& offsets = offsets_.emplace_back(operand, std::vector<int64_t>()).second;
    const Layout layout = layout_of(problem, operand);
    for (const Element& element : sample_of(view(problem, operand), layout, affordable)) {
      offsets.push_back(element.offset(layout));
      exact_.push_back(definition.result(operand, element));
    }
  }
}

double ReferenceCheck::error_of(const Plan& plan) const {
  testbed_.run(plan);
  std::vector<double> values;
  for (const auto& [operand, offsets] : offsets_) {
    append_values(testbed_.tensor(operand), offsets, values);
  }
  return relative_error(values, exact_) +
         error_of_rows(plan.problem(), Operand::moments, testbed_) +
         error_of_rows(plan.problem(), Operand::daffine, testbed_);
}

}  // namespace faltung
