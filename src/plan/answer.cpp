#include "plan/answer.hpp"

#include <algorithm>

#include "plan/accuracy.hpp"

namespace faltung {
namespace {

/// A copy of a scratch tensor on the host, in fp64, with the same strides.
class HostTensor {
 public:
  HostTensor(const ScratchTensor& tensor, const View& shape)
      : shape_(shape), places_(tensor.read(0, tensor.extent())) {}
  HostTensor(const Problem& problem, const Testbed& testbed, Operand operand)
      : HostTensor(testbed.tensor(operand), view(problem, operand)) {}

  double* at(int64_t row, int64_t channel = 0) {
    if (places_.empty()) return nullptr;
    return &places_[row * shape_.strides[0] + channel * shape_.strides[1] - shape_.min_offset()];
  }

  void append_row(int64_t row, std::vector<double>& elements) {
    if (places_.empty()) return;
    const double* const first = at(row);
    for (int64_t index = 0, count = shape_.elements() / shape_.sizes[0]; index < count; ++index) {
      int64_t offset = 0;
      int64_t rest = index;
      for (std::size_t axis = shape_.sizes.size(); axis-- > 1; rest /= shape_.sizes[axis]) {
        offset += rest % shape_.sizes[axis] * shape_.strides[axis];
      }
      elements.push_back(first[offset]);
    }
  }

 private:
  View shape_;
  std::vector<double> places_;
};

std::vector<int64_t> affordable_rows(const Problem& problem, double most_multiply_adds) {
  const int64_t all = view(problem, written(problem)).sizes[0];
  const double share = std::min(most_multiply_adds / multiply_adds(problem), 1.0);
  const auto affordable = static_cast<int64_t>(share * static_cast<double>(all));
  std::vector<int64_t> rows(std::min(std::max<int64_t>(affordable, 2), all));
  for (int64_t i = 1; i < std::ssize(rows); ++i) rows[i] = i * (all - 1) / (std::ssize(rows) - 1);
  return rows;
}

/// The rows' elements in logical order, and then those of a bias gradient.
std::vector<double> elements(const Problem& problem, std::span<const int64_t> rows,
                             HostTensor written, HostTensor bias) {
  std::vector<double> all;
  for (const int64_t row : rows) written.append_row(row, all);
  if (problem.pass == Pass::weight) bias.append_row(0, all);
  return all;
}

std::vector<double> exact_elements(const Problem& problem, std::span<const int64_t> rows,
                                   const Testbed& testbed) {
  struct {
    HostTensor x, w, y, bias;
  } host{{problem, testbed, Operand::x},
         {problem, testbed, Operand::w},
         {problem, testbed, Operand::y},
         {testbed.bias(), bias_view(problem)}};
  auto& [x, w, y, bias] = host;

  Problem part = problem;
  part.dtype = DType::f64;
  if (problem.pass != Pass::weight) {
    part.batch = 1;
    for (const int64_t n : rows) solve_by_definition(part, {x.at(n), w.at(0), y.at(n), bias.at(0)});
  } else {
    if (problem.bias != Bias::none) {
      solve_by_definition(bias_alone(part), {x.at(0), w.at(0), y.at(0), bias.at(0)});
    }
    part.bias = Bias::none;
    part.groups = part.out_channels = 1;
    for (const int64_t filter : rows) {
      const int64_t group = filter / problem.out_channels;
      solve_by_definition(part,
                          {x.at(0, group * problem.in_channels), w.at(filter), y.at(0, filter)});
    }
  }
  return elements(problem, rows, std::move(member(host, written(problem))), std::move(bias));
}

}  // namespace

Answer::Answer(const Problem& problem, Device device, const Context& context, double multiply_adds)
    : testbed_(problem, device, context),
      rows_(affordable_rows(problem, multiply_adds)),
      exact_(exact_elements(problem, rows_, testbed_)) {}

double Answer::error_of(const Plan& plan) const {
  const Problem& problem = plan.problem();
  testbed_.run(plan);
  return relative_error(elements(problem, rows_, {problem, testbed_, written(problem)},
                                 {testbed_.bias(), bias_view(problem)}),
                        exact_);
}

}  // namespace faltung
