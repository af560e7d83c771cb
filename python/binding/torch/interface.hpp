// PyTorch through the C functions that it keeps stable: DLPack's exchange table, and the shim that
// its compiled models call. So one build of faltung serves every release.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include <cstdint>
#include <memory>

#include "backends/gpu/runtime/library.hpp"

namespace faltung::python {

class TorchInterface {
 public:
  /// From `Tensor.__dlpack_c_exchange_api__`. Throws UnsupportedError, which names what is missing.
  explicit TorchInterface(const nanobind::capsule& exchange_api);

  /// Valid while the tensor stays as it is.
  [[nodiscard]] DLTensor read(nanobind::handle tensor) const;
  /// Null on the CPU.
  [[nodiscard]] void* current_stream(DLDevice device) const;

  using Scope = std::unique_ptr<void, std::int32_t (*)(void*)>;
  /// Makes the device the current one, where PyTorch allocates, while the result lives.
  [[nodiscard]] Scope on_device(DLDevice device) const;
  /// A range in torch.profiler's trace, while the result lives.
  [[nodiscard]] Scope named(const char* name) const;

 private:
  const DLPackExchangeAPI* table_;

  // As torch/csrc/inductor/aoti_torch/c/shim.h declares them. Zero is success.
  using Status = std::int32_t;
  gpu::Library library_{{"libtorch_cpu.so", "@rpath/libtorch_cpu.dylib"}};
  Status (*current_device_)(std::int32_t*) = library_["aoti_torch_get_current_device_index"];
  Status (*enter_device_)(std::int32_t, void** guard) = library_["aoti_torch_create_device_guard"];
  Status (*leave_device_)(void* guard) = library_["aoti_torch_delete_device_guard"];
  Status (*start_range_)(const char* name, void* keywords, const void* inputs,
                         std::uint64_t input_count,
                         void** guard) = library_["aoti_record_function_start"];
  Status (*end_range_)(void* guard) = library_["aoti_record_function_end"];
};

inline bool is_on_cpu(DLDevice device) {
  return device.device_type == kDLCPU || device.device_type == kDLCUDAHost;
}

inline void* address_of(const DLTensor& tensor) {
  return reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(tensor.data) +
                                 tensor.byte_offset);
}

}  // namespace faltung::python
