// The CUDA driver, as far as faltung uses it.
#include <cuda.h>
#include <elf.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <span>
#include <string_view>

#include "machine.hpp"

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
namespace {

using Clock = std::chrono::steady_clock;
using stub::machine;
using stub::require;

struct Module {
  std::string image;
  int device;
  bool is_ptx = false;
  int capability = 0;
  unsigned most_threads = 1024;
  unsigned registers = 0;
  unsigned shared_bytes = 48 << 10;  ///< Until it asks for more.
};

std::list<Module> modules;
/// One more than the current device, or zero.
thread_local std::intptr_t context = 0;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUresult status(bool holds, const std::string& rule) {
  return require(holds, rule) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

int current_device() {
  require(context != 0, "a context is current");
  return static_cast<int>(context) - 1;
}

const stub::Gpu& current_gpu() { return machine().gpus.at(current_device()); }

CUresult not_captured(CUstream stream) {
  require(capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED, "no wait ends another thread's capture");
  return status(stream != stub::capturing_stream(), "nothing waits for a capturing stream");
}

template <class T>
T read_at(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(value));
  return value;
}

/// Each record of a `.nv.info` section has a format and a name. One format has a payload too.
void read_limits(std::string_view records, Module& module) {
  constexpr char kWithPayload = 4;
  constexpr char kMaxThreads = 0x05;
  constexpr char kRegisters = 0x2f;
  while (!records.empty()) {
    const char* const record = records.data();  // NOLINT(bugprone-suspicious-stringview-data-usage)
    if (record[1] == kMaxThreads) module.most_threads = read_at<unsigned>(record + 4);
    if (record[1] == kRegisters) module.registers = read_at<unsigned>(record + 8);
    records.remove_prefix(4 + (record[0] == kWithPayload ? read_at<std::uint16_t>(record + 2) : 0));
  }
}

Module read_module(const char* image) {
  Module module{.device = current_device()};
  if (!std::string_view(image).starts_with(ELFMAG)) {
    constexpr std::string_view kTarget = ".target sm_";
    module.image = image;
    module.is_ptx = true;
    module.capability = std::stoi(module.image.substr(module.image.find(kTarget) + kTarget.size()));
    return module;
  }
  const auto header = read_at<Elf64_Ehdr>(image);
  module.image.assign(image, header.e_shoff);
  // Version 8 of the format moved the architecture up by a byte.
  module.capability = (header.e_flags >> (header.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0)) & 0xff;
  for (int i = 0; i < header.e_shnum; ++i) {
    const auto section = read_at<Elf64_Shdr>(image + header.e_shoff + i * header.e_shentsize);
    if (section.sh_type == SHT_LOPROC) {
      read_limits({image + section.sh_offset, section.sh_size}, module);
    }
  }
  require(module.registers > 0, "machine code tells its registers");
  return module;
}

CUresult allocate(CUdeviceptr* block, std::size_t bytes) {
  if (bytes > std::size_t{1} << 32) return CUDA_ERROR_OUT_OF_MEMORY;
  const std::scoped_lock lock(stub::mutex());
  void* const memory = std::aligned_alloc(256, (bytes / 256 + 1) * 256);
  machine().allocations.insert(memory);
  *block = reinterpret_cast<CUdeviceptr>(memory);
  return status(context != 0, "a context is current");
}

CUresult deallocate(CUdeviceptr block) {
  const std::scoped_lock lock(stub::mutex());
  auto* const memory = reinterpret_cast<void*>(block);
  const bool live = machine().allocations.erase(memory) == 1;
  if (live) std::free(memory);
  return status(live, "only live memory is freed");
}

}  // namespace

CUresult cuInit(unsigned /*flags*/) { return static_cast<CUresult>(machine().init_status); }

CUresult cuDriverGetVersion(int* version) {
  *version = machine().driver_version;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult /*error*/, const char** text) {
  *text = "the stub's error";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = static_cast<int>(machine().gpus.size());
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return status(ordinal >= 0 && ordinal < std::ssize(machine().gpus), "a device exists");
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  std::snprintf(name, size, "%s", machine().gpus.at(device).name);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const stub::Gpu& gpu = machine().gpus.at(device);
  const std::map<CUdevice_attribute, int> values{
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu.capability / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, gpu.capability % 10},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, gpu.multiprocessors},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, gpu.shared_kib << 10},
      {CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, gpu.memory_pools ? 1 : 0},
      {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 1'600'000},
      {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, gpu.memory_kilohertz},
      {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 512}};
  if (!require(values.contains(attribute), "an attribute is known"))
    return CUDA_ERROR_INVALID_VALUE;
  *value = values.at(attribute);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* primary, CUdevice device) {
  *primary = reinterpret_cast<CUcontext>(std::intptr_t{device} + 1);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* current) {
  *current = reinterpret_cast<CUcontext>(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext current) {
  context = reinterpret_cast<std::intptr_t>(current);
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* block, size_t bytes) { return allocate(block, bytes); }

CUresult cuMemFree(CUdeviceptr block) { return deallocate(block); }

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream /*stream*/) {
  std::memcpy(reinterpret_cast<void*>(to), reinterpret_cast<const void*>(from), bytes);
  return status(context != 0, "a context is current");
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  *stream = reinterpret_cast<CUstream>(new char);
  return status(flags == CU_STREAM_NON_BLOCKING, "a new stream does not wait for the default one");
}

CUresult cuStreamDestroy(CUstream stream) {
  delete reinterpret_cast<char*>(stream);
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) { return not_captured(stream); }

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* capture) {
  *capture = stream == stub::capturing_stream() ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                                : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  *event = reinterpret_cast<CUevent>(new Clock::time_point());
  return status(flags == CU_EVENT_DEFAULT, "events can be timed");
}

CUresult cuEventDestroy(CUevent event) {
  delete reinterpret_cast<Clock::time_point*>(event);
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  *reinterpret_cast<Clock::time_point*>(event) = Clock::now();
  return not_captured(stream);
}

CUresult cuEventSynchronize(CUevent /*event*/) { return CUDA_SUCCESS; }

// The header gives this name to a second version, which drivers before CUDA 12.8 lack.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  const auto time = [](CUevent event) { return *reinterpret_cast<Clock::time_point*>(event); };
  *milliseconds = std::chrono::duration<float, std::milli>(time(end) - time(start)).count();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* loaded, const void* image) {
  const std::scoped_lock lock(stub::mutex());
  if (machine().load_status != 0) return static_cast<CUresult>(machine().load_status);
  const Module& module = modules.emplace_back(read_module(static_cast<const char*>(image)));
  *loaded = reinterpret_cast<CUmodule>(&modules.back());
  machine().architectures.insert((module.is_ptx ? "compute_" : "sm_") +
                                 std::to_string(module.capability));
  const int capability = current_gpu().capability;
  require(
      machine().driver_version >= 13000 || module.image.find("release 13.") == std::string::npos,
      "code is of no later major version than the driver");
  return status(module.capability <= capability &&
                    (module.is_ptx || module.capability / 10 == capability / 10),
                "code fits the GPU");
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = reinterpret_cast<CUfunction>(module);
  return status(reinterpret_cast<Module*>(module)->image.find(name) != std::string::npos,
                "a kernel is in its module");
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int bytes) {
  reinterpret_cast<Module*>(function)->shared_bytes = bytes;
  return status(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES &&
                    bytes <= current_gpu().shared_kib << 10,
                "a kernel asks for no more shared memory than there is");
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream /*stream*/, void** parameters, void** extra) {
  const std::scoped_lock lock(stub::mutex());
  if (machine().launch_status != 0) return static_cast<CUresult>(machine().launch_status);
  ++machine().launches;
  const Module& module = *reinterpret_cast<Module*>(function);
  const unsigned threads = block_x * block_y * block_z;
  require(module.device == current_device(), "a launch is on its module's device");
  require(grid_x >= 1 && grid_x < 1U << 31 && grid_y == 1 && grid_z == 1, "a grid is in bounds");
  require(threads >= 1 && threads <= module.most_threads && threads * module.registers <= 64 << 10,
          "a block's threads and registers fit");
  require(shared_bytes <= module.shared_bytes, "a block's shared memory fits");
  return status(parameters != nullptr && extra == nullptr, "parameters come in one way");
}

#ifndef STUB_WITHOUT_LATER_FUNCTIONS
CUresult cuMemAllocAsync(CUdeviceptr* block, size_t bytes, CUstream /*stream*/) {
  return current_gpu().memory_pools ? allocate(block, bytes) : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuMemFreeAsync(CUdeviceptr block, CUstream /*stream*/) {
  return current_gpu().memory_pools ? deallocate(block) : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion /*fetch*/, CUtensorMapFloatOOBfill fill) {
  require(current_gpu().capability >= 90 && rank <= 5, "only sm_90 and later have tensor maps");
  require(interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
          "a tensor is plain, and has zeros around it");
  const unsigned element_bytes = type == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2 : 4;
  const unsigned line = box[0] * element_bytes;
  require(line % 16 == 0 && (swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || line <= 16U << swizzle),
          "a box's first axis is whole chunks, and no longer than its swizzle");
  for (unsigned i = 0; i < rank; ++i) {
    require(sizes[i] >= 1 && sizes[i] <= 1ULL << 32, "a tensor's sizes are in bounds");
    require(box[i] >= 1 && box[i] <= 256 && steps[i] >= 1 && steps[i] <= 8, "a box is in bounds");
    require(i + 1 == rank || (strides[i] % 16 == 0 && strides[i] < 1ULL << 40 &&
                              strides[i] >= sizes[i] * (i > 0 ? strides[i - 1] : element_bytes)),
            "a tensor's strides are aligned, and ascend");
  }
  return cuTensorMapReplaceAddress(map, address);
}

CUresult cuTensorMapReplaceAddress(CUtensorMap* map, void* address) {
  return status(reinterpret_cast<std::uintptr_t>(map) % 64 == 0 &&
                    reinterpret_cast<std::uintptr_t>(address) % 16 == 0,
                "a tensor and its map are aligned");
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** extra) {
  for (const CUlaunchAttribute& attribute : std::span(config->attrs, config->numAttrs)) {
    require(attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                reinterpret_cast<Module*>(function)->capability >= 90,
            "only code that can wait for the launch before it starts early");
  }
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ,
                        config->blockDimX, config->blockDimY, config->blockDimZ,
                        config->sharedMemBytes, config->hStream, parameters, extra);
}
#endif
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
