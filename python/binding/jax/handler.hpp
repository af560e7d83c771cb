// The custom call that XLA makes in the place of a convolution.
#pragma once

#include "xla_ffi.hpp"

namespace faltung::python {

/// The call's one attribute is a description, whose tensors are its arguments and then its result.
xla::Error* handle_xla_cpu_call(xla::CallFrame* frame) noexcept;
/// The same for an NVIDIA GPU. It queues the work on XLA's stream.
xla::Error* handle_xla_cuda_call(xla::CallFrame* frame) noexcept;

}  // namespace faltung::python
