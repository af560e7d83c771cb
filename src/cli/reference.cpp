#include "cli/reference.hpp"

#include "backends/cpu/reference.hpp"

namespace faltung::cli {
namespace {

/// A copy of a scratch tensor on the host, in fp64, with the same strides.
class HostTensor {
 public:
  HostTensor(const ScratchTensor& tensor, const View& shape)
      : shape_(shape), places_(tensor.read(0, tensor.extent())) {}

  double* data() { return places_.empty() ? nullptr : &places_[-shape_.min_offset()]; }

  void append_elements(std::vector<double>& elements) {
    const double* const first = data();
    for (int64_t index = 0, count = shape_.elements(); index < count; ++index) {
      int64_t offset = 0;
      int64_t rest = index;
      for (std::size_t axis = shape_.sizes.size(); axis-- > 0; rest /= shape_.sizes[axis]) {
        offset += rest % shape_.sizes[axis] * shape_.strides[axis];
      }
      elements.push_back(first[offset]);
    }
  }

 private:
  View shape_;
  std::vector<double> places_;
};

HostTensor download(const Problem& problem, const Testbed& testbed, Operand operand) {
  return {testbed.tensor(operand), view(problem, operand)};
}

std::vector<double> elements(const Problem& problem, HostTensor written, HostTensor bias) {
  std::vector<double> all;
  written.append_elements(all);
  if (problem.pass == Pass::weight) bias.append_elements(all);
  return all;
}

}  // namespace

std::vector<double> outputs(const Problem& problem, const Testbed& testbed) {
  return elements(problem, download(problem, testbed, written(problem)),
                  {testbed.bias(), bias_view(problem)});
}

std::vector<double> exact_outputs(const Problem& problem, const Testbed& testbed) {
  struct {
    HostTensor x, w, y, bias;
  } host{download(problem, testbed, Operand::x),
         download(problem, testbed, Operand::w),
         download(problem, testbed, Operand::y),
         {testbed.bias(), bias_view(problem)}};
  Problem wide = problem;
  wide.dtype = DType::f64;
  cpu::reference(wide, {host.x.data(), host.w.data(), host.y.data(), host.bias.data()});
  return elements(problem, std::move(member(host, written(problem))), std::move(host.bias));
}

}  // namespace faltung::cli
