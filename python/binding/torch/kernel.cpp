#include "kernel.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>
#include <nanobind/typing.h>

#include <algorithm>

#include "../errors.hpp"
#include "../interpreter.hpp"
#include "../signature.hpp"
#include "problem/shape.hpp"

namespace faltung::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

/// The living threads that have entered a kernel, as `threading.get_ident` names them.
class Visitor {
 public:
  Visitor() { all().assign(thread_, true); }
  ~Visitor() { all().erase(thread_); }
  Visitor(const Visitor&) = delete;
  Visitor& operator=(const Visitor&) = delete;

  static LruCache<unsigned long, bool>& all() {
    return made_once([] { return LruCache<unsigned long, bool>(SIZE_MAX); });
  }

 private:
  unsigned long thread_ = PyThread_get_thread_ident();
};

/// Adds the tensors to the signature, and returns those that are not None.
std::vector<DLTensor> read_inputs(const Kernel& kernel, const nb::tuple& arguments,
                                  Signature& signature) {
  std::vector<DLTensor> inputs;
  inputs.reserve(kernel.positions.size());
  for (const std::size_t position : kernel.positions) {
    const nb::handle tensor = arguments[position];
    signature.add(tensor.is_none());
    if (tensor.is_none()) continue;
    const DLTensor& view = inputs.emplace_back(kernel.context->torch.read(tensor));
    signature.add(view.dtype.code, view.dtype.bits, static_cast<int>(view.device.device_type),
                  view.device.device_id, alignment_of(address_of(view)));
    signature.add(std::span(view.shape, view.ndim));
    signature.add(std::span(view.strides, view.ndim));
  }
  return inputs;
}

/// Returns false if one of the arguments that are no tensors has no signature.
bool add_options(const Kernel& kernel, const nb::tuple& arguments, Signature& signature) {
  std::size_t position = 0;
  for (const nb::handle argument : arguments) {
    const bool is_option = std::ranges::count(kernel.positions, position) == 0 &&
                           std::ranges::count(kernel.number_positions, position) == 0;
    if (is_option && !add_value(signature, argument)) return false;
    ++position;
  }
  return true;
}

nb::tuple read_switches(const Kernel& kernel, std::span<const DLTensor> inputs) {
  const nb::tuple nothing;
  const Py_ssize_t count = std::ssize(kernel.switches);
  auto values = nb::steal<nb::tuple>(PyTuple_New(count + 1));
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyTuple_SetItem(values.ptr(), i, call_python(kernel.switches[i], nothing).release().ptr());
  }
  const bool may_round = !kernel.precision.is_none() && !inputs.empty() &&
                         !is_on_cpu(inputs.front().device) && inputs.front().dtype.bits == 32;
  nb::object precision = may_round ? call_python(kernel.precision, nothing) : nb::none();
  PyTuple_SetItem(values.ptr(), count, precision.release().ptr());
  return values;
}

/// Null if the call is not one to run as it is.
const Runnable* runnable_of(nb::handle prepared, DLDevice device, nb::object& owner) {
  static const nb::handle kName = PyUnicode_InternFromString("runnable");
  owner = nb::getattr(prepared, kName);
  if (owner.is_none()) return nullptr;
  const auto* runnable = nb::inst_ptr<Runnable>(owner);
  return runnable->calls_to_skip > 0 || runnable->is_stale(device) ? nullptr : runnable;
}

/// The dispatcher calls this with less ado than it would a method of nanobind's.
PyObject* enter(PyObject* kernel, PyObject* arguments) noexcept {
  return to_c_api(
      [&] { return (*nb::inst_ptr<Kernel>(kernel))(nb::borrow<nb::tuple>(arguments)); });
}

void bind_context(nb::module_& module) {
  nb::class_<KernelContext>(module, "KernelContext")
      .def(
          "__init__",
          [](KernelContext* self, const nb::capsule& exchange_api) {
            new (self) KernelContext{TorchInterface(exchange_api)};
          },
          "exchange_api"_a)
      .def_prop_ro("cache", [](KernelContext& self) { return &self.cache; })
      .def(
          "profiled",
          [](const KernelContext& self, const std::string& name,
             const nb::typed<nb::callable, nb::any()>& function) {
            const TorchInterface::Scope range = self.torch.named(name.c_str());
            return nb::borrow<nb::any>(call_python(function, nb::tuple()));
          },
          "name"_a, "function"_a)
      .def(
          "kernel",
          [](KernelContext& self, int64_t number, std::vector<std::size_t> positions,
             std::vector<std::size_t> number_positions, std::vector<nb::object> switches,
             nb::object precision, nb::object serve) {
            static PyMethodDef definition{"kernel", enter, METH_VARARGS, nullptr};
            const nb::object kernel =
                nb::cast(Kernel{&self, number, std::move(positions), std::move(number_positions),
                                std::move(switches), std::move(precision), std::move(serve)});
            return nb::steal<nb::any>(PyCFunction_New(&definition, kernel.ptr()));
          },
          "number"_a, "positions"_a, "number_positions"_a, "switches"_a, "precision"_a.none(),
          "serve"_a, nb::keep_alive<0, 1>());
  const nb::class_<Kernel> kernel(module, "Kernel");
}

void bind_runnable(nb::module_& module) {
  using Tensors = nb::typed<nb::sequence, nb::any>;
  nb::class_<Runnable>(module, "Runnable")
      .def(
          "__init__",
          [](Runnable* self, const KernelContext& context,
             std::variant<Call*, NormCall*, DecodeCall*> given, int threads, nb::object allocate,
             std::vector<nb::object> blocks, std::shared_ptr<Report::Tally> tally, std::string name,
             decltype(self->nvtx) nvtx) {
            auto call = std::visit([](auto* each) -> decltype(self->call) { return *each; }, given);
            new (self)
                Runnable{&context.torch,    std::move(call),  threads,         std::move(allocate),
                         std::move(blocks), std::move(tally), std::move(name), std::move(nvtx)};
          },
          "context"_a, "call"_a, "threads"_a, "allocate"_a, "blocks"_a, "tally"_a, "name"_a,
          "nvtx"_a.none(), nb::keep_alive<1, 2>())
      .def_rw("calls_to_skip", &Runnable::calls_to_skip)
      .def("is_stale", [](const Runnable& self,
                          nb::handle x) { return self.is_stale(self.torch->read(x).device); })
      .def("run", [](const Runnable& self, const Tensors& tensors, const Numbers& numbers) {
        std::vector<DLTensor> inputs;
        for (const nb::handle tensor : tensors) inputs.push_back(self.torch->read(tensor));
        return nb::borrow<nb::any>(self.run(inputs, numbers));
      });
}

}  // namespace

nb::object Kernel::operator()(const nb::tuple& arguments) const {
  thread_local const Visitor visitor;
  Signature signature;
  signature.add(number);
  std::vector<DLTensor> inputs;
  try {
    inputs = read_inputs(*this, arguments, signature);
  } catch (const nb::python_error&) {  // NOLINT(bugprone-empty-catch): DLPack lacks its dtype.
  }
  const nb::tuple switches = read_switches(*this, inputs);
  const bool has_signature =
      !inputs.empty() && add_options(*this, arguments, signature) && add_value(signature, switches);

  nb::object failure = nb::none();
  if (const auto prepared = has_signature ? context->cache.find(signature.bytes) : std::nullopt) {
    nb::object owner;
    if (const Runnable* runnable = runnable_of(*prepared, inputs.front().device, owner)) {
      Numbers numbers{};
      std::ranges::transform(number_positions, numbers.begin(),
                             [&](std::size_t at) { return nb::cast<double>(arguments[at]); });
      nb::object outcome = runnable->run(inputs, numbers);
      if (nb::isinstance<nb::tuple>(outcome)) {
        return runnable->blocks.size() == 2 ? nb::object(nb::borrow<nb::tuple>(outcome)[0])
                                            : outcome;
      }
      failure = std::move(outcome);
    }
  }
  nb::object key = nb::none();
  if (has_signature) key = nb::bytes(signature.bytes.data(), signature.bytes.size());
  return call_python(serve, nb::make_tuple(key, switches, failure, arguments));
}

void bind_torch(nb::module_& module) {
  module.def("convolving_threads", [] { return Visitor::all().keys(); });
  bind_context(module);
  bind_runnable(module);
}

}  // namespace faltung::python
