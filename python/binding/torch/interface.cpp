#include "interface.hpp"

#include "faltung/error.hpp"

namespace faltung::python {

namespace nb = nanobind;

TorchInterface::TorchInterface(const nb::capsule& exchange_api) {
  const auto* header =
      static_cast<const DLPackExchangeAPIHeader*>(exchange_api.data("dlpack_exchange_api"));
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) {
    header = header->prev_api;
  }
  table_ = reinterpret_cast<const DLPackExchangeAPI*>(header);
  if (table_ == nullptr || table_->dltensor_from_py_object_no_sync == nullptr) {
    throw UnsupportedError("cannot find version 1 of DLPack's exchange functions");
  }
}

DLTensor TorchInterface::read(nb::handle tensor) const {
  DLTensor view;
  if (table_->dltensor_from_py_object_no_sync(tensor.ptr(), &view) != 0) throw nb::python_error();
  return view;
}

void* TorchInterface::current_stream(DLDevice device) const {
  void* stream = nullptr;
  if (!is_on_cpu(device) &&
      table_->current_work_stream(device.device_type, device.device_id, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

TorchInterface::Scope TorchInterface::on_device(DLDevice device) const {
  void* guard = nullptr;
  std::int32_t current = 0;
  const bool is_current =
      is_on_cpu(device) || (current_device_(&current) == 0 && current == device.device_id);
  if (!is_current && enter_device_(device.device_id, &guard) != 0) {
    throw Error("PyTorch could not switch to the tensors' GPU");
  }
  return {guard, leave_device_};
}

TorchInterface::Scope TorchInterface::named(const char* name) const {
  void* guard = nullptr;
  start_range_(name, nullptr, nullptr, 0, &guard);
  return {guard, end_range_};
}

}  // namespace faltung::python
