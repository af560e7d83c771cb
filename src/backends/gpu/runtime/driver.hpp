// The part of the CUDA driver API that faltung uses, declared here so that building needs no
// toolkit. The signatures and values are those of cuda.h in CUDA 13.0.
#pragma once

#include <cstddef>
#include <string_view>

#include "backends/gpu/runtime/library.hpp"

namespace faltung::gpu {

struct Driver {
  using Result = int;
  using Handle = void*;  ///< A context, module, function, stream or event.

  static constexpr Result kSuccess = 0;
  static constexpr Result kOutOfMemory = 2;
  static constexpr int kMaxDynamicSharedBytes = 8;  ///< A function attribute.

  /// Device attributes.
  enum Attribute {  // NOLINT(performance-enum-size): passed as a C enum.
    kClockKilohertz = 13,
    kMultiprocessors = 16,
    kMemoryClockKilohertz = 36,
    kMemoryBusBits = 37,
    kMajor = 75,
    kMinor = 76,
    kSharedBytesPerBlock = 97,
  };

  Library library{"libcuda.so.1"};

  Result (*init)(unsigned flags) = library["cuInit"];
  Result (*error_string)(Result, const char**) = library["cuGetErrorString"];

  Result (*device_count)(int*) = library["cuDeviceGetCount"];
  Result (*device)(int*, int ordinal) = library["cuDeviceGet"];
  Result (*device_name)(char*, int size, int device) = library["cuDeviceGetName"];
  Result (*device_attribute)(int*, Attribute, int device) = library["cuDeviceGetAttribute"];

  Result (*primary_context)(Handle*, int device) = library["cuDevicePrimaryCtxRetain"];
  Result (*current_context)(Handle*) = library["cuCtxGetCurrent"];
  Result (*push_context)(Handle) = library["cuCtxPushCurrent_v2"];
  Result (*pop_context)(Handle*) = library["cuCtxPopCurrent_v2"];

  Result (*load_module)(Handle*, const void* image) = library["cuModuleLoadData"];
  Result (*module_function)(Handle*, Handle module, const char*) = library["cuModuleGetFunction"];
  Result (*set_function_attribute)(Handle, int attribute, int) = library["cuFuncSetAttribute"];
  Result (*launch)(Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   Handle stream, void** parameters, void** extra) = library["cuLaunchKernel"];

  Result (*allocate)(void**, std::size_t, Handle stream) = library["cuMemAllocAsync"];
  Result (*deallocate)(void*, Handle stream) = library["cuMemFreeAsync"];
  Result (*copy)(void* to, const void* from, std::size_t, Handle stream) = library["cuMemcpyAsync"];

  Result (*synchronize)(Handle stream) = library["cuStreamSynchronize"];
  Result (*capture_status)(Handle stream, int*) = library["cuStreamIsCapturing"];

  Result (*create_event)(Handle*, unsigned flags) = library["cuEventCreate"];
  Result (*destroy_event)(Handle) = library["cuEventDestroy_v2"];
  Result (*record_event)(Handle, Handle stream) = library["cuEventRecord"];
  Result (*await_event)(Handle) = library["cuEventSynchronize"];
  Result (*milliseconds)(float*, Handle start, Handle end) = library["cuEventElapsedTime"];

  /// Throws Error, naming the action, unless the result is a success.
  void check(Result result, std::string_view action) const;
};

/// Loads and starts the driver on first use. Throws Error.
const Driver& driver();

}  // namespace faltung::gpu
