// A kernel for PyTorch's dispatcher that runs no Python code for a call that it has seen before.
//
// A training step can wait for the host. So all that depends only on a call's signature is worked
// out once, in Python, and kept. What is left is to look that up, allocate and launch.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

#include "runnable.hpp"

namespace faltung::python {

/// What all kernels share. Guarded by the GIL.
struct KernelContext {
  TorchInterface torch;
  /// Each value has an attribute `runnable`, which may be None.
  CallCache<nanobind::object> cache{Planner::kDefaultCapacity};
};

struct Kernel {
  /// One result as it is, and several as a tuple.
  nanobind::object operator()(const nanobind::tuple& arguments) const;

  KernelContext* context;
  int64_t number;                      ///< Tells its signatures from other kernels'.
  std::vector<std::size_t> positions;  ///< Of the inputs among the arguments, x first.
  /// Of the Numbers, as far as it has any. They are no part of a signature.
  std::vector<std::size_t> number_positions;
  /// Functions that take nothing, and give what else a call depends on, such as the policy.
  std::vector<nanobind::object> switches;
  /// None, or one more, which is slow. It is asked only for f32 on a GPU, and else counts as None.
  nanobind::object precision;
  /// Serves every other call. It gets the signature, or None if there is none; the switches'
  /// values; the RuntimeError with which the cached call has just failed, or None; and the
  /// arguments.
  nanobind::object serve;
};

void bind_torch(nanobind::module_& module);

}  // namespace faltung::python
