// Reading a framework's tensors through DLPack's table of C functions. A training step can wait
// for the host, and this takes a fraction of the time that asking for their attributes does.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "api/call.hpp"

namespace faltung::python {

class DlpackRunner {
 public:
  /// From a tensor type's `__dlpack_c_exchange_api__`. All tensors must then be of that type.
  explicit DlpackRunner(const nanobind::capsule& api);

  /// All that a plan can depend on in these tensors or Nones, and the integers in `options`, whose
  /// lists and tuples may nest.
  [[nodiscard]] nanobind::bytes signature(const nanobind::tuple& tensors,
                                          nanobind::handle options) const;

  /// Runs on the framework's current stream. None stands for a tensor that the call was made
  /// without. `fresh` holds the results and then the workspace, all newly allocated.
  void run(const Call& call, const nanobind::tuple& inputs, const nanobind::list& fresh,
           int threads) const;

 private:
  struct Table;

  [[nodiscard]] nanobind::dlpack::dltensor read(nanobind::handle tensor) const;

  const Table* table_;
};

}  // namespace faltung::python
