#include "faltung/conv.hpp"

#include "api/call_cache.hpp"
#include "api/fields.hpp"
#include "api/geometry.hpp"

namespace faltung {
namespace {

template <class Tensors>
NamedTensors named(const Tensors& tensors) {
  NamedTensors given;
  for (const auto& [name, member] : kFields<Tensors>) {
    if ((tensors.*member).given()) given.emplace_back(name, tensors.*member);
  }
  return given;
}

}  // namespace

Dims conv_output_sizes(const Dims& x_sizes, const Dims& w_sizes, const ConvOptions& options) {
  return resolve_geometry({"x", x_sizes}, {"w", w_sizes}, options).output_sizes;
}

void conv(const ConvTensors& tensors, const ConvOptions& options, const Execution& execution) {
  run_once(Operation::forward, named(tensors), options, execution);
}

void conv_transpose(const ConvTensors& tensors, ConvOptions options, const Execution& execution) {
  options.transposed = true;
  conv(tensors, options, execution);
}

void conv_backward(const BackwardTensors& tensors, const ConvOptions& options,
                   const Execution& execution) {
  run_once(Operation::backward, named(tensors), options, execution);
}

void conv_double_backward(const DoubleBackwardTensors& tensors, const ConvOptions& options,
                          const Execution& execution) {
  run_once(Operation::double_backward, named(tensors), options, execution);
}

}  // namespace faltung
