#include "runnable.hpp"

#include "../errors.hpp"
#include "../huge_pages.hpp"
#include "../interpreter.hpp"

namespace faltung::python {
namespace {

namespace nb = nanobind;

void* address_of_fresh(const DLTensor& tensor) {
  if (is_on_cpu(tensor.device)) {
    prefer_huge_pages(address_of(tensor), {tensor.shape, tensor.shape + tensor.ndim},
                      tensor.dtype.bits / 8);
  }
  return address_of(tensor);
}

nb::object allocate_and_run(const Runnable& self, std::span<const DLTensor> inputs,
                            const Numbers& numbers) {
  const TorchInterface& torch = *self.torch;
  const DLDevice device = inputs.front().device;
  const TorchInterface::Scope on_device = torch.on_device(device);
  std::vector<void*> addresses;
  addresses.reserve(inputs.size() + self.blocks.size());
  for (const DLTensor& input : inputs) addresses.push_back(address_of(input));

  const auto allocate = [&](const nb::object& block) {
    if (block.is_none()) return block;
    nb::object tensor = call_python(self.allocate, block);
    addresses.push_back(address_of_fresh(torch.read(tensor)));
    return tensor;
  };
  const Py_ssize_t count = std::ssize(self.blocks) - 1;
  nb::object results = nb::steal(PyTuple_New(count));
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyTuple_SetItem(results.ptr(), i, allocate(self.blocks[i]).release().ptr());
  }
  std::span<std::byte> workspace;
  const nb::object workspace_owner = allocate(self.blocks.back());
  if (!workspace_owner.is_none()) {
    workspace = {static_cast<std::byte*>(addresses.back()),
                 std::visit([](const auto& call) { return call.workspace_size(); }, self.call)};
    addresses.pop_back();
  }

  const Context context{.stream = torch.current_stream(device), .threads = self.threads};
  without_gil([&] {
    if (const auto* norm = std::get_if<NormCall>(&self.call)) {
      const auto [eps, momentum] = numbers;
      return norm->run(addresses, momentum, eps, workspace, context);
    }
    if (const auto* step = std::get_if<DecodeCall>(&self.call))
      return step->run(addresses, context);
    std::get<Call>(self.call).run(addresses, workspace, context);
  });
  ++self.tally->calls;
  return results;
}

}  // namespace

bool Runnable::is_stale(DLDevice device) const {
  const Call* const convolution = std::get_if<Call>(&call);
  return convolution != nullptr &&
         convolution->is_stale([&] { return torch->current_stream(device); });
}

nb::object Runnable::run(std::span<const DLTensor> inputs, const Numbers& numbers) const {
  const TorchInterface::Scope range = torch->named(name.c_str());
  if (nvtx) call_python(nvtx->first, nb::make_tuple(name));
  nb::object outcome;
  try {
    outcome = allocate_and_run(*this, inputs, numbers);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    outcome = nb::borrow(error.value());
  } catch (const Error& error) {
    outcome = to_python(error);
  }
  if (nvtx) call_python(nvtx->second, nb::tuple());
  return outcome;
}

}  // namespace faltung::python
