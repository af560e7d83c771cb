#include "faltung/conv.hpp"

#include "api/call.hpp"
#include "api/geometry.hpp"

namespace faltung {

Dims conv_output_sizes(const Dims& x_sizes, const Dims& w_sizes, const ConvOptions& options) {
  return resolve_geometry({"x", x_sizes}, {"w", w_sizes}, options).output_sizes;
}

void conv(const ConvTensors& tensors, const ConvOptions& options, const Execution& execution) {
  run(lower(tensors, options), tensors.y.device, execution);
}

void conv_transpose(const ConvTensors& tensors, ConvOptions options, const Execution& execution) {
  options.transposed = true;
  conv(tensors, options, execution);
}

void conv_backward(const BackwardTensors& tensors, const ConvOptions& options,
                   const Execution& execution) {
  run(lower(tensors, options), tensors.dy.device, execution);
}

void conv_double_backward(const DoubleBackwardTensors& tensors, const ConvOptions& options,
                          const Execution& execution) {
  const Tensor& either = tensors.dx.given() ? tensors.dx : tensors.dw;
  const Tensor& output = tensors.ddy.given() ? tensors.ddy : either;
  run(lower(tensors, options), output.device, execution);
}

}  // namespace faltung
