// All that faltung asks of a GPU's run-time. CUDA's driver API and HIP give most of it the same
// signatures under other names, and cuda.hpp and hip.cpp supply the rest. Everything is declared
// here, after cuda.h of CUDA 13.0 and hip_runtime_api.h of HIP 5.2, so building needs no toolkit.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "backends/gpu/runtime/failure.hpp"
#include "backends/gpu/runtime/hardware.hpp"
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
  static constexpr unsigned kNonBlockingStream = 1;
  static constexpr int kRelaxedCapture = 2;

  struct Description {
    std::string name;
    std::string amd_architecture;  ///< Such as "gfx942". Empty on NVIDIA's.
    Hardware hardware;
    bool memory_pools = false;  ///< Whether memory can be allocated in a stream's order.
  };

  /// The numbers under which a run-time tells what Description holds.
  struct Attributes {
    int multiprocessors;
    int shared_bytes_per_block;
    int clock_kilohertz;
    int memory_clock_kilohertz;
    int memory_bus_bits;
    int memory_pools;
  };

  Driver(Device::Kind kind, Library library) : kind_(kind), library_(std::move(library)) {}
  virtual ~Driver() = default;

  /// These throw UnsupportedError if the run-time cannot start, and ArgumentError for an index
  /// beyond its GPUs. Only `open` takes memory on the GPU.
  [[nodiscard]] int device_count() const;
  [[nodiscard]] Description describe(int index) const;
  [[nodiscard]] Selection open(int index) const;

  /// Unless the result is a success, throws the kind of Error that fits it, naming the action.
  void check(Result result, std::string_view action) const;
  [[noreturn]] void fail_as(Failure failure, Result result, std::string_view action) const;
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
  virtual Result launch_dependent(Handle function, const Grid& grid, Handle stream,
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

  /// These two need Description::memory_pools, and are null in an old run-time.
  Result (*allocate_in_order)(void**, std::size_t,
                              Handle stream) = library_.if_present(choose("cuMemAllocAsync",
                                                                          "hipMallocAsync"));
  Result (*free_in_order)(void*, Handle stream) = library_.if_present(choose("cuMemFreeAsync",
                                                                             "hipFreeAsync"));
  Result (*allocate_now)(void**, std::size_t) = find("cuMemAlloc_v2", "hipMalloc");
  Result (*free_now)(void*) = find("cuMemFree_v2", "hipFree");

  Result (*create_stream)(Handle*, unsigned flags) = find("cuStreamCreate",
                                                          "hipStreamCreateWithFlags");
  Result (*destroy_stream)(Handle) = find("cuStreamDestroy_v2", "hipStreamDestroy");
  Result (*exchange_capture_mode)(int*) = find("cuThreadExchangeStreamCaptureMode",
                                               "hipThreadExchangeStreamCaptureMode");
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

  Result (*init)(unsigned flags) = find("cuInit", "hipInit");
  Result (*count_devices)(int*) = find("cuDeviceGetCount", "hipGetDeviceCount");
  Result (*find_device)(int*, int ordinal) = find("cuDeviceGet", "hipDeviceGet");
  Result (*device_name)(char*, int size, int device) = find("cuDeviceGetName", "hipDeviceGetName");
  Result (*device_attribute)(int*, int which, int device) = find("cuDeviceGetAttribute",
                                                                 "hipDeviceGetAttribute");

 protected:
  /// For a step without which there is no GPU to use, so that its failure is a refusal.
  void check_start(Result result, std::string_view action) const;
  [[nodiscard]] int attribute(int which, int device) const;
  /// All but the architecture, the capability and what follows from them.
  [[nodiscard]] Description describe_by(const Attributes& attributes, int device) const;

 private:
  [[nodiscard]] virtual Description describe_device(int device) const = 0;
  virtual Result selection_of(Selection* selection, int device) const = 0;
  [[nodiscard]] virtual const char* error_text(Result result) const = 0;
  [[nodiscard]] virtual bool is_refusal(Result result) const = 0;

  [[nodiscard]] int device_at(int index) const;
  [[nodiscard]] const char* choose(const char* cuda, const char* hip) const {
    return kind_ == Device::Kind::cuda ? cuda : hip;
  }
  [[nodiscard]] Library::Symbol find(const char* cuda, const char* hip) const {
    return library_[choose(cuda, hip)];
  }
};

/// A run-time does not survive a fork, and the child may find its locks and faltung's held by
/// threads that are gone. So this refuses the child before it waits for any.
class FirstUser {
 public:
  /// Throws UnsupportedError if another process has called it first.
  void require_this_process();

 private:
  std::atomic<pid_t> process_ = 0;
};

/// Loads the run-time on first use. Throws UnsupportedError.
const Driver& hip_driver();

/// Whether the environment opts in to AMD GPUs.
bool amd_is_wanted();

}  // namespace faltung::gpu
