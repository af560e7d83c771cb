// AMD's GPUs, through the HIP run-time. This has run only against a simulation, so it is opt-in.
#include <array>

#include "backends/gpu/runtime/driver.hpp"
#include "faltung/error.hpp"
#include "support/log.hpp"

namespace faltung::gpu {
namespace {

/// hipDeviceProp_t as HIP 5 laid it out, which later versions keep under the suffix R0000.
struct alignas(8) Properties {
  std::array<char, 396> before;
  std::array<char, 256> architecture;
  std::array<char, 140> after;
};

class Hip final : public Driver {
 public:
  Hip()
      : Driver(Device::Kind::hip,
               Library({"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"})) {
    warn(
        "faltung has never been tested on an AMD GPU. Each new plan is compared with the CPU's "
        "reference first, and `faltung check --device hip` tests this machine.");
  }

  Result selected(Selection* selection) const override {
    int device = 0;
    const Result result = current_device_(&device);
    *selection = device;
    return result;
  }

  Result select(Selection selection) const override {
    return set_device_(static_cast<int>(selection));
  }

  /// A kernel may have all of it without asking.
  Result allow_shared_memory(Handle /*function*/, int /*bytes*/) const override { return kSuccess; }

  Result copy(void* to, const void* from, std::size_t bytes, Handle stream) const override {
    constexpr int kInferDirection = 4;
    return copy_(to, from, bytes, kInferDirection, stream);
  }

 private:
  [[nodiscard]] Description describe_device(int device) const override {
    constexpr Attributes kAttributes{.multiprocessors = 63,
                                     .shared_bytes_per_block = 74,
                                     .clock_kilohertz = 5,
                                     .memory_clock_kilohertz = 60,
                                     .memory_bus_bits = 59,
                                     .memory_pools = 88};
    Properties properties{};
    check(properties_(&properties, device), "describe the device");
    Description gpu = describe_by(kAttributes, device);
    gpu.amd_architecture = properties.architecture.data();
    return gpu;
  }

  Result selection_of(Selection* selection, int device) const override {
    *selection = device;
    return kSuccess;
  }

  [[nodiscard]] bool is_refusal(Result result) const override {
    constexpr Result kNoBinaryForGpu = 209;
    constexpr Result kNotSupported = 801;
    return result == kNoBinaryForGpu || result == kNotSupported;
  }

  [[nodiscard]] const char* error_text(Result result) const override {
    return error_string_(result);
  }

  const char* (*error_string_)(Result) = library()["hipGetErrorString"];
  Result (*properties_)(Properties*, int device) = library()["hipGetDevicePropertiesR0000"];
  Result (*current_device_)(int*) = library()["hipGetDevice"];
  Result (*set_device_)(int) = library()["hipSetDevice"];
  Result (*copy_)(void* to, const void* from, std::size_t, int direction,
                  Handle) = library()["hipMemcpyAsync"];
};

}  // namespace

bool amd_is_wanted() { return is_switched_on("FALTUNG_AMD"); }

const Driver& hip_driver() {
  if (!amd_is_wanted()) {
    throw UnsupportedError(
        "faltung has never been tested on an AMD GPU: set FALTUNG_AMD=1 to try it");
  }
  static FirstUser first_user;
  first_user.require_this_process();
  static const Driver* const loaded = new Hip();
  return *loaded;
}

}  // namespace faltung::gpu
