// All that faltung asks of a GPU's run-time. CUDA's driver API and HIP give most of it the same
// signatures under other names, and cuda.cpp and hip.cpp supply the rest. Everything is declared
// here, after cuda.h of CUDA 13.0 and hip_runtime_api.h of HIP 5.2, so building needs no toolkit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "backends/gpu/hardware.hpp"
#include "backends/gpu/runtime/library.hpp"
#include "faltung/tensor.hpp"

namespace faltung::gpu {

class Driver {
  Device::Kind kind_;
  Library library_;

 public:
  using Result = int;
  using Handle = void*;             ///< A module, function, stream or event.
  using Selection = std::intptr_t;  ///< What makes one GPU the current one of a thread.

  static constexpr Result kSuccess = 0;
  static constexpr Result kOutOfMemory = 2;

  struct Opened {
    std::string name;
    std::string architecture;  ///< Such as "sm_90a" or "gfx942".
    Hardware hardware;
    Selection selection = 0;
  };

  Driver(Device::Kind kind, Library library) : kind_(kind), library_(std::move(library)) {}
  virtual ~Driver() = default;

  /// Throws Error if there is no such GPU.
  [[nodiscard]] Opened open(int index) const;
  /// Throws Error, naming the action, unless the result is a success.
  void check(Result result, std::string_view action) const;
  [[nodiscard]] const Library& library() const { return library_; }

  /// A launch along one axis.
  struct Grid {
    unsigned blocks;
    unsigned threads;
    unsigned shared_bytes;
  };
  Result launch_in_order(Handle function, const Grid& grid, Handle stream,
                         void** parameters) const {
    return launch(function, grid.blocks, 1, 1, grid.threads, 1, 1, grid.shared_bytes, stream,
                  parameters, nullptr);
  }
  /// Lets a kernel start before the one ahead of it has ended, if Hardware::overlaps.
  virtual Result launch_eagerly(Handle function, const Grid& grid, Handle stream,
                                void** parameters) const {
    return launch_in_order(function, grid, stream, parameters);
  }

  virtual Result selected(Selection* selection) const = 0;
  virtual Result select(Selection selection) const = 0;
  virtual Result allow_shared_memory(Handle function, int bytes) const = 0;
  virtual Result copy(void* to, const void* from, std::size_t bytes, Handle stream) const = 0;

  Result (*load_module)(Handle*, const void* image) = find("cuModuleLoadData", "hipModuleLoadData");
  Result (*module_function)(Handle*, Handle module, const char*) = find("cuModuleGetFunction",
                                                                        "hipModuleGetFunction");
  Result (*launch)(Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   Handle stream, void** parameters,
                   void** extra) = find("cuLaunchKernel", "hipModuleLaunchKernel");

  Result (*allocate)(void**, std::size_t, Handle stream) = find("cuMemAllocAsync",
                                                                "hipMallocAsync");
  Result (*deallocate)(void*, Handle stream) = find("cuMemFreeAsync", "hipFreeAsync");

  Result (*synchronize)(Handle stream) = find("cuStreamSynchronize", "hipStreamSynchronize");
  Result (*capture_status)(Handle stream, int*) = find("cuStreamIsCapturing",
                                                       "hipStreamIsCapturing");

  Result (*create_event)(Handle*, unsigned flags) = find("cuEventCreate",
                                                         "hipEventCreateWithFlags");
  Result (*destroy_event)(Handle) = find("cuEventDestroy_v2", "hipEventDestroy");
  Result (*record_event)(Handle, Handle stream) = find("cuEventRecord", "hipEventRecord");
  Result (*await_event)(Handle) = find("cuEventSynchronize", "hipEventSynchronize");
  Result (*milliseconds)(float*, Handle start, Handle end) = find("cuEventElapsedTime",
                                                                  "hipEventElapsedTime");

 protected:
  /// The numbers under which a run-time tells what Hardware holds.
  struct Attributes {
    int multiprocessors;
    int shared_bytes_per_block;
    int clock_kilohertz;
    int memory_clock_kilohertz;
    int memory_bus_bits;
  };

  [[nodiscard]] int attribute(int which, int device) const;
  [[nodiscard]] Hardware hardware(const Attributes& attributes, int device) const;

 private:
  /// All but the name.
  [[nodiscard]] virtual Opened describe(int device) const = 0;
  [[nodiscard]] virtual const char* error_text(Result result) const = 0;

  [[nodiscard]] Library::Symbol find(const char* cuda, const char* hip) const {
    return library_[kind_ == Device::Kind::cuda ? cuda : hip];
  }

  Result (*init_)(unsigned flags) = find("cuInit", "hipInit");
  Result (*device_count_)(int*) = find("cuDeviceGetCount", "hipGetDeviceCount");
  Result (*device_)(int*, int ordinal) = find("cuDeviceGet", "hipDeviceGet");
  Result (*name_)(char*, int size, int device) = find("cuDeviceGetName", "hipDeviceGetName");
  Result (*attribute_)(int*, int which, int device) = find("cuDeviceGetAttribute",
                                                           "hipDeviceGetAttribute");
};

/// These load the run-time on first use. They throw Error.
const Driver& cuda_driver();
const Driver& hip_driver();

/// Whether the environment opts in to AMD GPUs.
bool amd_is_wanted();

}  // namespace faltung::gpu
