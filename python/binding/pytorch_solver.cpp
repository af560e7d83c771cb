#include "pytorch_solver.hpp"

#include <algorithm>
#include <span>

#include "backends/cpu/cpu.hpp"

namespace faltung::python {
namespace {

/// Positions at the end of the padded x that no window reaches.
int64_t leftover(const Axis& axis) { return axis.pad - trailing_pad(axis); }

const char* refusal(const Problem& problem) {
  if (problem.accumulate) return "cannot accumulate";
  for (const Axis& axis : problem.axes) {
    if (leftover(axis) < 0 || leftover(axis) >= axis.stride) return "pads both ends alike";
  }
  for (const Operand operand : kOperands) {
    if (view(problem, operand).min_offset() < 0) return "takes no negative strides";
  }
  return problem.bias_stride < 0 ? "takes no negative strides" : nullptr;
}

Tensor tensor_of(const Problem& problem, Operand operand, const Operands& operands) {
  const View shape = view(problem, operand);
  Tensor tensor{member(operands, operand), problem.dtype};
  // PyTorch tells layouts apart by their strides, even along an extent of one.
  const Channels order = nearest_order(problem, operand);
  for (int i = 0; i < std::ssize(shape.sizes); ++i) {
    if (i >= 2 && i < std::ssize(shape.sizes) - spatial_rank(problem)) continue;
    tensor.sizes.push_back(shape.sizes[i]);
    tensor.strides.push_back(shape.strides[i]);
  }
  if (is_dense(problem, operand, order)) tensor.strides = dense_strides(tensor.sizes, order);
  return tensor;
}

PyTorchPass pass_of(const Problem& problem, const Operands& operands) {
  PyTorchPass pass{.written = written(problem),
                   .x = tensor_of(problem, Operand::x, operands),
                   .w = tensor_of(problem, Operand::w, operands),
                   .y = tensor_of(problem, Operand::y, operands),
                   .transposed = problem.bias == Bias::x,
                   .groups = problem.groups};
  if (problem.bias != Bias::none) {
    pass.bias = Tensor{operands.bias,
                       problem.dtype,
                       Device::cpu(),
                       {bias_view(problem).elements()},
                       {problem.bias_stride}};
  }
  for (const Axis& axis : std::span(problem.axes).last(spatial_rank(problem))) {
    pass.stride.push_back(axis.stride);
    pass.padding.push_back(axis.pad);
    pass.dilation.push_back(axis.dilation);
    pass.output_padding.push_back(pass.transposed ? leftover(axis) : 0);
  }
  return pass;
}

}  // namespace

Solver pytorch_solver(std::function<void(const PyTorchPass&)> run, std::vector<DType> dtypes,
                      std::string version) {
  const auto offer = [run = std::move(run), dtypes = std::move(dtypes)](const Request& request) {
    const Problem& problem = request.problem;
    if (std::ranges::count(dtypes, problem.dtype) == 0) {
      return Offer::decline("has no tuned kernel for this dtype on this processor");
    }
    if (const char* reason = refusal(problem)) return Offer::decline(reason);
    const Executable executable{
        [run, problem](const Operands& operands, std::byte*, const Context&) {
          run(pass_of(problem, operands));
        }};
    return Offer{{{.traits = {.deterministic = false},
                   .cost = cpu::vendor_cost(problem),
                   .build = [executable] { return std::optional(executable); }}}};
  };
  return {.name = "cpu.pytorch",
          .kind = Solver::Kind::vendor,
          .device = Device::Kind::cpu,
          .offer = offer,
          .library = [version = std::move(version)] { return "PyTorch " + version; }};
}

}  // namespace faltung::python
