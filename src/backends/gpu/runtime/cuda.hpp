// NVIDIA's GPUs, through the CUDA driver API. One is selected by its primary context, which
// frameworks use too.
#pragma once

#include <array>

#include "backends/gpu/runtime/driver.hpp"
#include "backends/gpu/runtime/tensor_mapping.hpp"

namespace faltung::gpu {

class Cuda final : public Driver {
 public:
  static constexpr Attributes kAttributes{.multiprocessors = 16,
                                          .shared_bytes_per_block = 97,
                                          .clock_kilohertz = 13,
                                          .memory_clock_kilohertz = 36,
                                          .memory_bus_bits = 37,
                                          .memory_pools = 115};
  static constexpr int kCapabilityMajor = 75;
  static constexpr int kCapabilityMinor = 76;
  static constexpr int kMaxDynamicSharedBytes = 8;
  static constexpr int kProgrammaticStreamSerialization = 6;
  /// A tensor map's elements are only moved, so their size is all that counts.
  static constexpr int kMapOf16Bits = 1;
  static constexpr int kMapOf32Bits = 2;
  static constexpr int kMapOfTf32 = 11;
  static constexpr int kFetchLinesOf128Bytes = 2;
  /// The swizzle for a box whose first axis has 32, 64 or 128 bytes.
  static constexpr int swizzle_for(int bytes) { return bytes == 128 ? 3 : bytes / 32; }

  /// The results that refuse a kernel: no machine code for the GPU, no PTX compiler, PTX that is
  /// too new, a PTX compiler that is switched off, and an operation that is not supported.
  static constexpr std::array<Result, 5> kRefusals{209, 221, 222, 223, 801};

  struct LaunchAttribute {
    int id;
    alignas(8) std::array<int, 16> value;
  };

  struct LaunchConfig {
    std::array<unsigned, 3> grid;
    std::array<unsigned, 3> block;
    unsigned shared_bytes;
    Handle stream;
    const LaunchAttribute* attributes;
    unsigned attribute_count;
  };

  Cuda() : Driver(Device::Kind::cuda, Library({"libcuda.so.1"})) {}

  /// Of the newest CUDA that the driver serves.
  [[nodiscard]] int major_version() const { return version() / 1000; }

  /// It points at nothing until `replace_address` has been called.
  [[nodiscard]] HostTensorMap encode(const TensorMapping& mapping) const;

  Result launch_dependent(Handle function, const Grid& grid, Handle stream,
                          void** parameters) const override;
  Result selected(Selection* selection) const override { return current_context(selection); }
  Result select(Selection selection) const override { return set_context(selection); }
  Result allow_shared_memory(Handle function, int bytes) const override {
    return set_function_attribute(function, kMaxDynamicSharedBytes, bytes);
  }
  Result copy(void* to, const void* from, std::size_t bytes, Handle stream) const override {
    return copy_async(to, from, bytes, stream);
  }

  Result (*driver_version)(int*) = library()["cuDriverGetVersion"];
  Result (*error_string)(Result, const char**) = library()["cuGetErrorString"];
  Result (*primary_context)(Selection*, int device) = library()["cuDevicePrimaryCtxRetain"];
  Result (*current_context)(Selection*) = library()["cuCtxGetCurrent"];
  Result (*set_context)(Selection) = library()["cuCtxSetCurrent"];
  Result (*set_function_attribute)(Handle, int attribute, int) = library()["cuFuncSetAttribute"];
  Result (*copy_async)(void* to, const void* from, std::size_t,
                       Handle stream) = library()["cuMemcpyAsync"];
  /// These three are null in an old driver.
  Result (*launch_configured)(const LaunchConfig*, Handle function, void** parameters,
                              void** extra) = library().if_present("cuLaunchKernelEx");
  Result (*encode_tiled)(void* map, int type, std::uint32_t rank, void* address,
                         const std::uint64_t* sizes, const std::uint64_t* strides,
                         const std::uint32_t* box, const std::uint32_t* steps, int interleave,
                         int swizzle, int fetch,
                         int fill) = library().if_present("cuTensorMapEncodeTiled");
  Result (*replace_address)(void* map,
                            void* address) = library().if_present("cuTensorMapReplaceAddress");

 private:
  /// Such as 12030 for CUDA 12.3.
  [[nodiscard]] int version() const;

  [[nodiscard]] Description describe_device(int device) const override;
  Result selection_of(Selection* selection, int device) const override {
    return primary_context(selection, device);
  }
  [[nodiscard]] const char* error_text(Result result) const override;
  [[nodiscard]] bool is_refusal(Result result) const override;
};

/// Loads the driver on first use. Throws UnsupportedError.
const Cuda& cuda_driver();

}  // namespace faltung::gpu
