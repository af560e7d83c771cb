// The HIP run-time, as far as faltung uses it.
#include <dlfcn.h>
#include <elf.h>
#include <hip/hip_runtime_api.h>
#include <sanitizer/asan_interface.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <string_view>
#include <utility>

#include "runner.h"
#include "simulation.hpp"

// They are there only where the kernels are executed.
#pragma weak __asan_poison_memory_region
#pragma weak __asan_unpoison_memory_region

namespace faltung::gpu::kernels {

/// What amdgcn.cuh's `shared_memory` declares. Its second half is always out of bounds.
alignas(16) char bytes[2 * (64 << 10)];  // NOLINT(*-avoid-c-arrays, misc-use-internal-linkage)

}  // namespace faltung::gpu::kernels

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
namespace {

using Clock = std::chrono::steady_clock;
using simulation::require;

constexpr int kSharedBytes = 64 << 10;
constexpr std::array kArchitectures{"gfx942:sramecc+:xnack-", "gfx1100"};
/// EF_AMDGPU_MACH in a code object's header.
constexpr std::array<unsigned, 2> kMachines{0x4c, 0x41};
constexpr std::array<unsigned, 2> kWaveWidths{64, 32};

struct Allocation {
  std::size_t bytes;
  int device;
};

struct Module {
  std::string image;
  int device;
  void (*entry)(void**) = nullptr;  ///< Of code for the host.
};

std::recursive_mutex mutex;
std::vector<std::string> breaches;
std::map<const char*, Allocation> allocations;
std::map<hipEvent_t, Clock::time_point> events;
std::list<Module> modules;
std::uintptr_t events_made = 0;
thread_local int device_of_thread = 0;

hipError_t status(bool holds, const char* rule) {
  return require(holds, rule) ? hipSuccess : hipErrorInvalidValue;
}

hipError_t not_captured(hipStream_t stream) {
  return status(stream != simulation::capturing_stream(), "nothing waits for a capturing stream");
}

/// Each block finds NaN in its shared memory, and nothing beyond that.
void execute(const Module& module, unsigned blocks, unsigned threads, unsigned shared_bytes,
             void** parameters) {
  using faltung::gpu::kernels::bytes;
  static unsigned in_use = 0;
  const std::scoped_lock lock(mutex);
  in_use = shared_bytes;
  __asan_poison_memory_region(bytes, sizeof(bytes));
  __asan_unpoison_memory_region(bytes, shared_bytes);
  runner_launch(module.entry, parameters, {blocks, threads, kWaveWidths.at(module.device)},
                [] { std::memset(bytes, 0xff, in_use); });
}

}  // namespace

bool simulation::require(bool holds, const char* rule) {
  const std::scoped_lock lock(mutex);
  if (!holds) breaches.emplace_back(rule);
  return holds;
}

std::vector<std::string> simulation::take_breaches() {
  const std::scoped_lock lock(mutex);
  return std::exchange(breaches, {});
}

int simulation::current_device() { return device_of_thread; }

bool simulation::is_device_memory(const void* first, std::size_t bytes) {
  const std::scoped_lock lock(mutex);
  const auto* begin = static_cast<const char*>(first);
  const auto after = allocations.upper_bound(begin);
  if (after == allocations.begin()) return false;
  const auto& [start, allocation] = *std::prev(after);
  return begin + bytes <= start + allocation.bytes && allocation.device == device_of_thread;
}

void* simulation::capturing_stream() { return &mutex; }

std::size_t simulation::live_hip_objects() {
  const std::scoped_lock lock(mutex);
  return allocations.size() + events.size();
}

hipError_t hipInit(unsigned flags) { return status(flags == 0, "hipInit takes no flags"); }

const char* hipGetErrorString(hipError_t /*error*/) { return "a simulated error"; }

hipError_t hipGetDeviceCount(int* count) {
  *count = kArchitectures.size();
  return hipSuccess;
}

hipError_t hipDeviceGet(hipDevice_t* device, int ordinal) {
  *device = ordinal;
  return status(ordinal == 0 || ordinal == 1, "a device exists");
}

hipError_t hipDeviceGetName(char* name, int size, hipDevice_t device) {
  std::snprintf(name, size, "Simulated %s", kArchitectures.at(device));
  return hipSuccess;
}

extern "C" hipError_t hipGetDevicePropertiesR0000(hipDeviceProp_t* properties, int device) {
  static_assert(HIP_VERSION_MAJOR == 5, "later headers give this name to another layout");
  *properties = {};
  std::snprintf(properties->gcnArchName, sizeof(properties->gcnArchName), "%s",
                kArchitectures.at(device));
  return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int device) {
  const std::map<hipDeviceAttribute_t, int> values{
      {hipDeviceAttributeMultiprocessorCount, 304},
      {hipDeviceAttributeMaxSharedMemoryPerBlock, kSharedBytes},
      {hipDeviceAttributeMemoryPoolsSupported, device},  // The first GPU has none.
      {hipDeviceAttributeClockRate, 2'100'000},
      {hipDeviceAttributeMemoryClockRate, 2'500'000},
      {hipDeviceAttributeMemoryBusWidth, 8192}};
  if (!require(values.contains(attribute), "an attribute is known")) return hipErrorInvalidValue;
  *value = values.at(attribute);
  return hipSuccess;
}

hipError_t hipGetDevice(int* device) {
  *device = device_of_thread;
  return hipSuccess;
}

hipError_t hipSetDevice(int device) { return hipDeviceGet(&device_of_thread, device); }

hipError_t hipMalloc(void** block, size_t bytes) {
  if (bytes > std::size_t{1} << 30) return hipErrorOutOfMemory;
  const std::scoped_lock lock(mutex);
  if (posix_memalign(block, 256, bytes) != 0) return hipErrorOutOfMemory;
  allocations[static_cast<char*>(*block)] = {bytes, device_of_thread};
  return hipSuccess;
}

hipError_t hipFree(void* block) {
  const std::scoped_lock lock(mutex);
  const bool live = allocations.erase(static_cast<char*>(block)) == 1;
  if (live) std::free(block);
  return status(live, "only live memory is freed");
}

hipError_t hipMallocAsync(void** block, size_t bytes, hipStream_t /*stream*/) {
  return device_of_thread == 0 ? hipErrorNotSupported : hipMalloc(block, bytes);
}

hipError_t hipFreeAsync(void* block, hipStream_t /*stream*/) {
  return device_of_thread == 0 ? hipErrorNotSupported : hipFree(block);
}

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind,
                          hipStream_t /*stream*/) {
  const bool sound = kind == hipMemcpyDefault && (simulation::is_device_memory(to, bytes) ||
                                                  simulation::is_device_memory(from, bytes));
  if (sound) std::memcpy(to, from, bytes);
  return status(sound, "a copy lies within device memory, and infers its direction");
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
  *stream = reinterpret_cast<hipStream_t>(new char);
  return status(flags == hipStreamNonBlocking, "a new stream does not wait for the default one");
}

hipError_t hipStreamDestroy(hipStream_t stream) {
  delete reinterpret_cast<char*>(stream);
  return hipSuccess;
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  thread_local hipStreamCaptureMode current = hipStreamCaptureModeGlobal;
  std::swap(*mode, current);
  return status(current != hipStreamCaptureModeThreadLocal,
                "a capture mode is one that faltung means");
}

hipError_t hipStreamSynchronize(hipStream_t stream) { return not_captured(stream); }

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* capture) {
  *capture = stream == simulation::capturing_stream() ? hipStreamCaptureStatusActive
                                                      : hipStreamCaptureStatusNone;
  return hipSuccess;
}

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) {
  const std::scoped_lock lock(mutex);
  *event = reinterpret_cast<hipEvent_t>(++events_made);
  events[*event] = {};
  return status(flags == hipEventDefault, "events can be timed");
}

hipError_t hipEventDestroy(hipEvent_t event) {
  const std::scoped_lock lock(mutex);
  return status(events.erase(event) == 1, "only a live event is destroyed");
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  const std::scoped_lock lock(mutex);
  events.at(event) = Clock::now();
  return not_captured(stream);
}

hipError_t hipEventSynchronize(hipEvent_t event) {
  const std::scoped_lock lock(mutex);
  return status(events.at(event) != Clock::time_point(), "an event is recorded before it is read");
}

hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t start, hipEvent_t end) {
  const std::scoped_lock lock(mutex);
  *milliseconds =
      std::chrono::duration<float, std::milli>(events.at(end) - events.at(start)).count();
  return hipEventSynchronize(start);
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  const auto* const text = static_cast<const char*>(image);
  if (std::string_view(text).starts_with(simulation::kHostCode)) {
    void* const library = dlopen(text + simulation::kHostCode.size(), RTLD_NOW);
    if (library == nullptr) return status(false, dlerror());
    const std::scoped_lock lock(mutex);
    modules.push_back(
        {{}, device_of_thread, reinterpret_cast<void (*)(void**)>(dlsym(library, "entry"))});
    *module = reinterpret_cast<hipModule_t>(&modules.back());
    return hipSuccess;
  }
  Elf64_Ehdr header;
  std::memcpy(&header, image, sizeof(header));
  if (!require(header.e_machine == EM_AMDGPU &&
                   (header.e_flags & 0xff) == kMachines.at(device_of_thread),
               "code is compiled for the current device")) {
    return hipErrorInvalidImage;
  }
  const std::scoped_lock lock(mutex);
  modules.push_back({{text, header.e_shoff}, device_of_thread});
  *module = reinterpret_cast<hipModule_t>(&modules.back());
  return hipSuccess;
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  *function = reinterpret_cast<hipFunction_t>(module);
  const auto& [image, device, entry] = *reinterpret_cast<const Module*>(module);
  return status(entry != nullptr || image.find(name + std::string(".kd")) != std::string::npos,
                "a kernel is in its module");
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y,
                                 unsigned grid_z, unsigned block_x, unsigned block_y,
                                 unsigned block_z, unsigned shared_bytes, hipStream_t /*stream*/,
                                 void** parameters, void** extra) {
  const std::uint64_t block = std::uint64_t{block_x} * block_y * block_z;
  const std::uint64_t threads = block * grid_x * grid_y * grid_z;
  const Module& module = *reinterpret_cast<const Module*>(function);
  const hipError_t result =
      status(module.device == device_of_thread && block <= 1024 && threads > 0 &&
                 threads < std::uint64_t{1} << 32 && shared_bytes <= kSharedBytes &&
                 (parameters == nullptr) != (extra == nullptr),
             "a launch is on its module's device, and within the limits");
  if (result == hipSuccess && module.entry != nullptr)
    execute(module, grid_x, block_x, shared_bytes, parameters);
  return result;
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
