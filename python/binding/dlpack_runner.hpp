// Reading a framework's tensors through DLPack's table of C functions. A training step can wait
// for the host, and this takes a fraction of the time that asking for their attributes does.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>
#include <nanobind/typing.h>

#include "api/call.hpp"

namespace faltung::python {

class DlpackRunner {
 public:
  using Tuple = nanobind::typed<nanobind::tuple, nanobind::any, nanobind::ellipsis>;
  using List = nanobind::typed<nanobind::list, nanobind::any>;

  /// From a tensor type's `__dlpack_c_exchange_api__`. All tensors must then be of that type.
  explicit DlpackRunner(const nanobind::capsule& api);

  /// All that a plan can depend on in these tensors or Nones, and `options` as add_value takes it.
  [[nodiscard]] nanobind::bytes signature(const Tuple& tensors, nanobind::handle options) const;

  /// Runs on the framework's current stream. None stands for a tensor that the call was made
  /// without. `fresh` holds the results and then the workspace, all newly allocated.
  void run(const Call& call, const Tuple& inputs, const List& fresh, int threads) const;

 private:
  [[nodiscard]] DLTensor read(nanobind::handle tensor) const;

  const DLPackExchangeAPI* table_;
};

}  // namespace faltung::python
