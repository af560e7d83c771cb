// faltung._core: the C++ library in terms of addresses, so that it links against no framework.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>
#include <nanobind/typing.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "api/call_cache.hpp"
#include "api/decode_call.hpp"
#include "backends/backend.hpp"
#include "backends/cpu/simd/processor.hpp"
#include "cli/cli.hpp"
#include "errors.hpp"
#include "faltung/faltung.h"
#include "faltung/faltung.hpp"
#include "interpreter.hpp"
#include "metal.hpp"
#include "norm.hpp"
#include "planner/norms/norms.hpp"
#include "planner/offers/offers.hpp"
#include "shim.hpp"
#include "signature.hpp"
#include "torch/kernel.hpp"

namespace faltung::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

using Address = std::uintptr_t;
using AxisPadding = std::variant<std::pair<std::int64_t, std::int64_t>, std::string>;

std::vector<Padding> to_paddings(const std::vector<AxisPadding>& axes) {
  std::vector<Padding> paddings;
  for (const AxisPadding& axis : axes) {
    if (const auto* word = std::get_if<std::string>(&axis)) {
      paddings.emplace_back(std::string_view(*word));
    } else {
      paddings.emplace_back(std::get<0>(axis).first, std::get<0>(axis).second);
    }
  }
  return paddings;
}

std::optional<DType> to_dtype(nb::dlpack::dtype dtype) {
  using Code = nb::dlpack::dtype_code;
  const auto is = [&](Code code, std::uint8_t bits) {
    return dtype == nb::dlpack::dtype{static_cast<std::uint8_t>(code), bits, 1};
  };
  if (is(Code::Float, 32)) return DType::f32;
  if (is(Code::Float, 64)) return DType::f64;
  if (is(Code::Float, 16)) return DType::f16;
  if (is(Code::Bfloat, 16)) return DType::bf16;
  if (is(Code::Int, 32)) return DType::i32;
  return std::nullopt;
}

std::optional<Device> to_device(int type, int index) {
  if (type == nb::device::cpu::value || type == nb::device::cuda_host::value) return Device::cpu();
  if (type == nb::device::cuda::value || type == nb::device::cuda_managed::value) {
    return Device::cuda(index);
  }
  if (type == nb::device::rocm::value) return Device::hip(index);
  return std::nullopt;
}

/// A view that is valid while the exporting array lives; nothing if the library cannot take it.
std::optional<Tensor> from_dlpack(nb::handle exported) {
  nb::ndarray<nb::ro> array;
  if (!nb::try_cast(exported, array, /*convert=*/false)) return std::nullopt;
  const auto dtype = to_dtype(array.dtype());
  const auto device = to_device(array.device_type(), array.device_id());
  if (!dtype || !device) return std::nullopt;
  return Tensor{const_cast<void*>(array.data()), *dtype, *device,
                Dims(array.shape_ptr(), array.shape_ptr() + array.ndim()),
                Dims(array.stride_ptr(), array.stride_ptr() + array.ndim())};
}

/// Returns once the stream's work is done, which is when a stopwatch behind it can be read.
void wait(Device device, Address stream) {
  backend_of(device).time([] {}, {.stream = reinterpret_cast<void*>(stream)});
}

void bind_tensor(nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("f32", DType::f32)
      .value("f64", DType::f64)
      .value("bf16", DType::bf16)
      .value("f16", DType::f16)
      .value("i32", DType::i32);

  nb::class_<Device>(module, "Device")
      .def_static("cpu", &Device::cpu)
      .def_static("cuda", &Device::cuda, "index"_a)
      .def_static("hip", &Device::hip, "index"_a)
      .def_static("metal", &Device::metal)
      .def("__str__", [](Device self) { return to_string(self); });

  nb::class_<Tensor>(module, "Tensor")
      .def(
          "__init__",
          [](Tensor* self, Address address, DType dtype, Device device, Dims sizes, Dims strides) {
            new (self) Tensor{reinterpret_cast<void*>(address), dtype, device, std::move(sizes),
                              std::move(strides)};
          },
          "address"_a, "dtype"_a, "device"_a, "sizes"_a, "strides"_a)
      .def_prop_ro("address",
                   [](const Tensor& self) { return reinterpret_cast<Address>(self.data); })
      .def_ro("dtype", &Tensor::dtype)
      .def_ro("device", &Tensor::device)
      .def_ro("sizes", &Tensor::sizes)
      .def_ro("strides", &Tensor::strides);

  module.def("from_dlpack", &from_dlpack, "array"_a);
  module.def(
      "dense_strides",
      [](const Dims& sizes, bool last) {
        return dense_strides(sizes, last ? Channels::last : Channels::first);
      },
      "sizes"_a, "last"_a);
  module.def("wait", &wait, "device"_a, "stream"_a, nb::call_guard<nb::gil_scoped_release>());
}

void bind_options(nb::module_& module) {
  nb::class_<Activation>(module, "Activation")
      .def(nb::init<std::string_view, double>(), "name"_a, "slope"_a);

  nb::class_<ConvOptions>(module, "Options")
      .def(
          "__init__",
          [](ConvOptions* self, Dims stride, const std::vector<AxisPadding>& padding, Dims dilation,
             std::int64_t groups, bool transposed, Dims output_padding,
             const std::vector<int>& padding_mode, bool accumulate, const Activation& activation,
             const Activation& prologue) {
            std::vector<PaddingMode> modes(padding_mode.size());
            std::ranges::transform(padding_mode, modes.begin(), [](int mode) {
              return static_cast<PaddingMode>(std::clamp(mode, -1, 255));
            });
            new (self) ConvOptions{.stride = std::move(stride),
                                   .padding = to_paddings(padding),
                                   .dilation = std::move(dilation),
                                   .groups = groups,
                                   .transposed = transposed,
                                   .output_padding = std::move(output_padding),
                                   .accumulate = accumulate,
                                   .padding_mode = std::move(modes),
                                   .activation = activation,
                                   .prologue = prologue};
          },
          "stride"_a, "padding"_a, "dilation"_a, "groups"_a, "transposed"_a, "output_padding"_a,
          "padding_mode"_a, "accumulate"_a, "activation"_a, "prologue"_a);

  module.def("output_sizes", &conv_output_sizes, "x_sizes"_a, "w_sizes"_a, "options"_a);
}

void bind_policy(nb::module_& module) {
  nb::enum_<Search>(module, "Search")
      .value("estimate", Search::estimate)
      .value("measure", Search::measure)
      .value("exhaustive", Search::exhaustive)
      .value("background", Search::background);

  module.attr("DEFAULT_MAX_WORKSPACE") = Policy::kDefaultMaxWorkspace;

  nb::class_<Policy>(module, "Policy")
      .def(
          "__init__",
          [](Policy* self, Search search, bool deterministic, bool tf32, bool transforms,
             std::size_t max_workspace, bool vendor, std::string solvers) {
            new (self) Policy{.search = search,
                              .deterministic = deterministic,
                              .math = {.tf32 = tf32, .transforms = transforms},
                              .max_workspace = max_workspace,
                              .vendor = vendor,
                              .solvers = std::move(solvers)};
          },
          nb::kw_only(), "search"_a, "deterministic"_a, "tf32"_a, "transforms"_a, "max_workspace"_a,
          "vendor"_a, "solvers"_a);

  module.def("check_solver_patterns", [](const std::string& patterns) {
    check_solver_patterns(default_solvers(), patterns);
  });
}

void plan_together(const std::vector<std::pair<Operation, NamedTensors>>& calls,
                   const ConvOptions& options, const Policy& policy, const Borrow& borrow,
                   Address stream) {
  std::vector<Problem> problems;
  for (const auto& [operation, tensors] : calls) {
    for (const Step& step : lower(operation, tensors, options)) problems.push_back(step.problem);
  }
  const Device device = calls.at(0).second.at(0).second.device;
  interruptibly(borrow, reinterpret_cast<void*>(stream), 0, [&](const Context& context) {
    Planner::global().plan(problems, device, policy, context);
  });
}

/// Unless its outputs are all `fresh`, they may overlap another tensor.
void run_on(const Call& call, const std::vector<Address>& given, bool fresh, const Borrow& borrow,
            Address stream) {
  std::vector<void*> addresses(given.size());
  std::ranges::transform(given, addresses.begin(),
                         [](Address each) { return reinterpret_cast<void*>(each); });
  interruptibly(borrow, reinterpret_cast<void*>(stream), 0, [&](const Context& context) {
    if (!fresh) call.check(addresses);
    call.run(addresses, context);
  });
}

void bind_cache(nb::module_& module) {
  module.def("signature", [](nb::handle value) -> std::optional<nb::bytes> {
    Signature signature;
    if (!add_value(signature, value)) return std::nullopt;
    return nb::bytes(signature.bytes.data(), signature.bytes.size());
  });

  using Cache = CallCache<nb::object>;
  nb::class_<Cache>(module, "CallCache")
      .def(nb::init<std::size_t>(), "capacity"_a = Planner::kDefaultCapacity)
      .def("find",
           [](Cache& self, const nb::bytes& key) {
             return nb::borrow<nb::any>(self.find({key.c_str(), key.size()}).value_or(nb::none()));
           })
      .def("clear", &Cache::clear)
      .def("keep", [](Cache& self, const nb::bytes& key, nb::object prepared) {
        self.assign({key.c_str(), key.size()}, std::move(prepared));
      });

  nb::class_<Report::Tally>(module, "Tally")
      .def_ro("rows", &Report::Tally::rows)
      .def("count", [](Report::Tally& self) { ++self.calls; })
      .def_prop_rw(
          "calls", [](const Report::Tally& self) { return self.calls.load(); },
          [](Report::Tally& self, std::int64_t calls) { self.calls = calls; });

  nb::class_<Report>(module, "Report")
      .def(nb::init<std::size_t>(), "capacity"_a = Planner::kDefaultCapacity)
      .def("tally_for", &Report::tally_for, "rows"_a)
      .def("tallies", &Report::tallies);
}

void bind_call(nb::module_& module) {
  nb::enum_<Operation>(module, "Operation")
      .value("forward", Operation::forward)
      .value("backward", Operation::backward)
      .value("double_backward", Operation::double_backward);

  nb::class_<Plan>(module, "Plan")
      .def_prop_ro("problem", [](const Plan& plan) { return to_string(plan.problem()); })
      .def_prop_ro("recipe", &Plan::recipe)
      .def_prop_ro("vendor", [](const Plan& plan) { return plan.traits().vendor; });

  nb::class_<Call>(module, "Call")
      .def(
          "__init__",
          [](Call* self, Operation operation, const NamedTensors& tensors,
             const ConvOptions& options, const Policy& policy, const Borrow& borrow, Address stream,
             int threads) {
            const auto plan = [&](const Context& context) {
              new (self) Call(operation, tensors, options, {.policy = policy, .context = context});
            };
            interruptibly(borrow, reinterpret_cast<void*>(stream), threads, plan);
          },
          "operation"_a, "tensors"_a, "options"_a, "policy"_a, "borrow"_a, "stream"_a, "threads"_a)
      .def("run", &run_on, "addresses"_a, "fresh"_a, "borrow"_a, "stream"_a)
      .def("is_stale",
           [](const Call& call, Address stream) {
             return call.is_stale([=] { return reinterpret_cast<void*>(stream); });
           })
      .def_prop_ro("workspace_size", &Call::workspace_size)
      .def_prop_ro("plans", [](const Call& call) {
        std::vector<Plan> plans;
        plans.reserve(call.plans().size());
        for (const auto& plan : call.plans()) plans.push_back(*plan);
        return plans;
      });

  nb::class_<DecodeCall>(module, "DecodeCall")
      .def(
          "__init__",
          [](DecodeCall* self, const NamedTensors& tensors, bool silu, Address stream) {
            without_gil([&] {
              new (self) DecodeCall(tensors, silu, {.stream = reinterpret_cast<void*>(stream)});
            });
          },
          "tensors"_a, "silu"_a, "stream"_a);

  module.def(
      "finish_tuning",
      [](Device device, const Borrow& borrow, Address stream) {
        interruptibly(borrow, reinterpret_cast<void*>(stream), 0, [&](const Context& context) {
          finish_norms(context);
          Planner::global().finish_tuning(device, context);
        });
      },
      "device"_a, "borrow"_a, "stream"_a);
  module.def("backlog", [] { return Planner::global().backlog(); });
  module.def("plan_together", &plan_together, "calls"_a, "options"_a, "policy"_a, "borrow"_a,
             "stream"_a);
}

}  // namespace
}  // namespace faltung::python

NB_MODULE(_core, module) {
  using namespace faltung::python;
  module.attr("VERSION") = faltung_version();
  module.def("forgo_avx512", &faltung::cpu::forgo_avx512);
  module.def("command_line", &faltung::cli::run);
  module.def("exit_safe", &exit_safe,
             nb::sig("def exit_safe(function: typing.Any, /) -> typing.Any"));
  prepare_for_exit();
  bind_errors(module);
  bind_tensor(module);
  bind_options(module);
  bind_policy(module);
  bind_call(module);
  bind_norm(module);
  bind_cache(module);
  bind_torch(module);
  bind_shims(module);
  bind_metal(module);
}
