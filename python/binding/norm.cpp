#include "norm.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "api/norm_call.hpp"
#include "interpreter.hpp"

namespace faltung::python {

namespace nb = nanobind;
using namespace nb::literals;

void bind_norm(nb::module_& module) {
  nb::enum_<Statistics>(module, "Statistics")
      .value("none", Statistics::none)
      .value("fixed", Statistics::fixed)
      .value("batch", Statistics::batch)
      .value("sample", Statistics::sample);

  nb::class_<NormOptions>(module, "NormOptions")
      .def(nb::init<bool, Statistics, int64_t, Activation>(), "backward"_a, "statistics"_a,
           "group_size"_a, "activation"_a);

  nb::class_<NormCall>(module, "NormCall")
      .def_static(
          "make",
          [](const NamedTensors& tensors, const NormOptions& options, const Policy& policy,
             const Borrow& borrow, std::uintptr_t stream) {
            std::optional<NormCall> call;
            interruptibly(borrow, reinterpret_cast<void*>(stream), 0, [&](const Context& context) {
              call = NormCall::make(tensors, options, policy, context);
            });
            return call;
          },
          "tensors"_a, "options"_a, "policy"_a, "borrow"_a, "stream"_a)
      .def_prop_ro("problem", [](const NormCall& call) { return to_string(call.norm()); })
      .def_prop_ro("recipe", &NormCall::recipe)
      .def_prop_ro("workspace_size", &NormCall::workspace_size);
}

}  // namespace faltung::python
