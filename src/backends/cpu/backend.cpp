// The host as a device: memory, copies and a stopwatch.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <fstream>
#include <new>

#include "backends/cpu/cpu.hpp"
#include "backends/cpu/threads.hpp"
#include "core/scalars.hpp"
#include "core/text.hpp"

namespace faltung::cpu {
namespace {

template <class T>
void copy_elements(const Copy& copy, const T* from, T* to) {
  const auto offset = [](const Layout& layout, int64_t n, int64_t c, int64_t d, int64_t h) {
    return n * layout.outer + c * layout.channel + d * layout.spatial[kDepth] +
           h * layout.spatial[kHeight];
  };
  const auto& [batch, channels, depth, height, width] = copy.sizes;
  for (int64_t row = 0; row < batch * depth * height; ++row) {
    const int64_t n = row / (depth * height);
    for (int64_t c = 0; c < channels; ++c) {
      const T* source = from + offset(copy.from, n, c, row / height % depth, row % height);
      T* target = to + offset(copy.to, n, c, row / height % depth, row % height);
      for (int64_t w = 0; w < width; ++w) {
        target[w * copy.to.spatial[kWidth]] = source[w * copy.from.spatial[kWidth]];
      }
    }
  }
}

std::string model_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    const std::size_t colon = line.find(": ");
    const bool names_model = line.starts_with("model name") || line.starts_with("CPU part");
    if (names_model && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "unknown processor";
}

class Host final : public Backend {
 public:
  void* allocate(std::size_t bytes, Device /*device*/, void* /*stream*/) override {
    return operator new(bytes, std::align_val_t{kWorkspaceAlignment}, std::nothrow);
  }
  void deallocate(void* block, Device /*device*/, void* /*stream*/) noexcept override {
    operator delete(block, std::align_val_t{kWorkspaceAlignment});
  }

  [[nodiscard]] std::string description(const Context& context) const override {
    static const std::string model = model_name();
    return concat(model, ", threads=", threads_of(context));
  }
  /// That of copy_elements, which is one thread's scalar loop and so far below the memory's.
  [[nodiscard]] double bandwidth() const override { return 2.5e9; }

  void upload(const void* host, void* device, std::size_t bytes, const Context&) override {
    std::memcpy(device, host, bytes);
  }
  void download(const void* device, void* host, std::size_t bytes, const Context&) override {
    std::memcpy(host, device, bytes);
  }
  void tile(std::span<const std::byte> block, std::span<std::byte> device,
            const Context&) override {
    for (std::size_t done = 0; done < device.size(); done += block.size()) {
      std::memcpy(&device[done], block.data(), std::min(block.size(), device.size() - done));
    }
  }
  [[nodiscard]] CopyFunction build_copy(const Copy& copy) override {
    return [copy](const void* from, void* to, const Context&) {
      visit_dtype(copy.dtype, [&]<class T>(T) {
        copy_elements(copy, static_cast<const T*>(from), static_cast<T*>(to));
      });
    };
  }

  [[nodiscard]] bool can_time(const Context&) const override { return true; }
  double time(const std::function<void()>& work, const Context&) override {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
};

}  // namespace

Backend& backend() {
  static Host host;
  return host;
}

}  // namespace faltung::cpu
