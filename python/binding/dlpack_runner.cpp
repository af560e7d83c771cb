#include "dlpack_runner.hpp"

#include <cstdint>
#include <functional>
#include <numeric>
#include <vector>

#include "faltung/error.hpp"
#include "huge_pages.hpp"
#include "interpreter.hpp"
#include "problem/shape.hpp"
#include "signature.hpp"

namespace faltung::python {

namespace nb = nanobind;

namespace {

/// Anything less may not hold a whole huge page.
constexpr std::int64_t kHugePagesFrom = 4 << 20;

void* address_of(const DLTensor& tensor) {
  return reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(tensor.data) +
                                 tensor.byte_offset);
}

bool is_on_cpu(const DLTensor& tensor) {
  return tensor.device.device_type == kDLCPU || tensor.device.device_type == kDLCUDAHost;
}

std::int64_t bytes_of(const DLTensor& tensor) {
  return std::accumulate(tensor.shape, tensor.shape + tensor.ndim,
                         std::int64_t{tensor.dtype.bits / 8}, std::multiplies());
}

}  // namespace

DlpackRunner::DlpackRunner(const nb::capsule& api) {
  const auto* header = static_cast<const DLPackExchangeAPIHeader*>(api.data("dlpack_exchange_api"));
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION)
    header = header->prev_api;
  table_ = reinterpret_cast<const DLPackExchangeAPI*>(header);
  if (table_ == nullptr || table_->dltensor_from_py_object_no_sync == nullptr) {
    throw Error("the framework does not offer version 1 of DLPack's exchange functions");
  }
}

DLTensor DlpackRunner::read(nb::handle tensor) const {
  DLTensor view;
  if (table_->dltensor_from_py_object_no_sync(tensor.ptr(), &view) != 0) throw nb::python_error();
  return view;
}

nb::bytes DlpackRunner::signature(const Tuple& tensors, nb::handle options) const {
  Signature signature;
  for (const nb::handle tensor : tensors) {
    signature.add(tensor.is_none());
    if (tensor.is_none()) continue;
    const DLTensor view = read(tensor);
    signature.add(view.dtype.code, view.dtype.bits, static_cast<int>(view.device.device_type),
                  view.device.device_id, alignment_of(address_of(view)));
    signature.add(std::span(view.shape, view.ndim));
    signature.add(std::span(view.strides, view.ndim));
  }
  if (!add_value(signature, options)) throw nb::type_error("options that have no signature");
  return nb::bytes(signature.bytes.data(), signature.bytes.size());
}

void DlpackRunner::run(const Call& call, const Tuple& inputs, const List& fresh,
                       int threads) const {
  Context context{.threads = threads};
  const DLTensor x = read(inputs[0]);
  if (!is_on_cpu(x) &&
      table_->current_work_stream(x.device.device_type, x.device.device_id, &context.stream) != 0) {
    throw nb::python_error();
  }
  std::vector<void*> addresses;
  addresses.reserve(inputs.size() + fresh.size());
  for (const nb::handle input : inputs) {
    if (!input.is_none()) addresses.push_back(address_of(read(input)));
  }
  for (const nb::handle tensor : fresh) {
    if (tensor.is_none()) continue;
    const DLTensor view = read(tensor);
    addresses.push_back(address_of(view));
    if (is_on_cpu(view) && bytes_of(view) >= kHugePagesFrom) {
      prefer_huge_pages(reinterpret_cast<std::intptr_t>(addresses.back()), bytes_of(view));
    }
  }
  std::span<std::byte> workspace;
  if (call.workspace_size() > 0) {
    workspace = {static_cast<std::byte*>(addresses.back()), call.workspace_size()};
    addresses.pop_back();
  }
  without_gil([&] { call.run(addresses, workspace, context); });
}

}  // namespace faltung::python
