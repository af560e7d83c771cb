// NVIDIA's GPUs, through the CUDA driver API. One is selected by its primary context, which
// frameworks use too.
#include <array>

#include "backends/gpu/runtime/driver.hpp"
#include "core/text.hpp"

namespace faltung::gpu {
namespace {

struct LaunchAttribute {
  int id;
  alignas(8) std::array<int, 16> value;
};

struct LaunchConfig {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  Driver::Handle stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

class Cuda final : public Driver {
 public:
  Cuda() : Driver(Device::Kind::cuda, {"libcuda.so.1"}) {}

  Result launch_eagerly(Handle function, const Grid& grid, Handle stream,
                        void** parameters) const override {
    constexpr int kProgrammaticStreamSerialization = 6;
    const LaunchAttribute attribute{.id = kProgrammaticStreamSerialization, .value = {1}};
    const LaunchConfig config{
        {grid.blocks, 1, 1}, {grid.threads, 1, 1}, grid.shared_bytes, stream, &attribute, 1};
    return launch_configured_(&config, function, parameters, nullptr);
  }

  Result selected(Selection* selection) const override { return current_context_(selection); }
  Result select(Selection selection) const override { return set_context_(selection); }

  Result allow_shared_memory(Handle function, int bytes) const override {
    constexpr int kMaxDynamicSharedBytes = 8;
    return set_function_attribute_(function, kMaxDynamicSharedBytes, bytes);
  }

  Result copy(void* to, const void* from, std::size_t bytes, Handle stream) const override {
    return copy_(to, from, bytes, stream);
  }

 private:
  [[nodiscard]] Opened describe(int device) const override {
    constexpr int kMajor = 75;
    constexpr int kMinor = 76;
    constexpr Attributes kAttributes{.multiprocessors = 16,
                                     .shared_bytes_per_block = 97,
                                     .clock_kilohertz = 13,
                                     .memory_clock_kilohertz = 36,
                                     .memory_bus_bits = 37};
    const int capability = 10 * attribute(kMajor, device) + attribute(kMinor, device);
    Opened opened{.architecture = concat("sm_", capability, capability == 90 ? "a" : ""),
                  .hardware = hardware(kAttributes, device)};
    opened.hardware.capability = capability;
    // Older drivers cannot capture such launches in a graph.
    constexpr int kFirstWithOverlaps = 12030;
    int version = 0;
    check(version_(&version), "read the driver's version");
    opened.hardware.overlaps = capability >= 90 && version >= kFirstWithOverlaps;
    check(primary_context_(&opened.selection, device), "open the device");
    return opened;
  }

  [[nodiscard]] const char* error_text(Result result) const override {
    const char* text = nullptr;
    error_string_(result, &text);
    return text;
  }

  Result (*version_)(int*) = library()["cuDriverGetVersion"];
  Result (*launch_configured_)(const LaunchConfig*, Handle function, void** parameters,
                               void** extra) = library()["cuLaunchKernelEx"];
  Result (*error_string_)(Result, const char**) = library()["cuGetErrorString"];
  Result (*primary_context_)(Selection*, int device) = library()["cuDevicePrimaryCtxRetain"];
  Result (*current_context_)(Selection*) = library()["cuCtxGetCurrent"];
  Result (*set_context_)(Selection) = library()["cuCtxSetCurrent"];
  Result (*set_function_attribute_)(Handle, int attribute, int) = library()["cuFuncSetAttribute"];
  Result (*copy_)(void* to, const void* from, std::size_t, Handle) = library()["cuMemcpyAsync"];
};

}  // namespace

const Driver& cuda_driver() {
  static const Driver* const loaded = new Cuda();
  return *loaded;
}

}  // namespace faltung::gpu
