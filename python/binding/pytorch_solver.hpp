// PyTorch's own CPU kernel as one more solver, so that the planner can time it beside faltung's.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/shape.hpp"
#include "faltung/faltung.hpp"

namespace faltung::python {

/// One pass, in the terms of PyTorch's operators.
struct PyTorchPass {
  Operand written = Operand::y;
  Tensor x;
  Tensor w;
  Tensor y;
  std::optional<Tensor> bias;
  bool transposed = false;  ///< The bias runs along x, which only a transposed convolution allows.
  Dims stride;
  Dims padding;
  Dims dilation;
  Dims output_padding;
  std::int64_t groups = 1;
};

/// "cpu.pytorch", which offers to `run` the problems in these dtypes that PyTorch can express.
Solver pytorch_solver(std::function<void(const PyTorchPass&)> run, std::vector<DType> dtypes,
                      std::string version);

}  // namespace faltung::python
