// The host as a device: memory, copies and a stopwatch.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <fstream>
#include <new>

#include "backends/cpu/cpu.hpp"
#include "backends/cpu/threads.hpp"
#include "problem/scalars.hpp"
#include "support/fork.hpp"
#include "support/text.hpp"

namespace faltung::cpu {
namespace {

/// Either side may be unaligned, so elements move as bytes.
template <int kSize>
void copy_elements(const Copy& copy, const std::byte* from, std::byte* to) {
  const auto offset = [](const Layout& layout, int64_t n, int64_t c, int64_t d, int64_t h) {
    return n * layout.outer + c * layout.channel + d * layout.spatial[kDepth] +
           h * layout.spatial[kHeight];
  };
  const auto& [batch, channels, depth, height, width] = copy.sizes;
  for (int64_t row = 0; row < batch * depth * height; ++row) {
    const int64_t n = row / (depth * height);
    for (int64_t c = 0; c < channels; ++c) {
      const std::byte* source =
          from + kSize * offset(copy.from, n, c, row / height % depth, row % height);
      std::byte* target = to + kSize * offset(copy.to, n, c, row / height % depth, row % height);
      if (copy.from.spatial[kWidth] == 1 && copy.to.spatial[kWidth] == 1) {
        std::memcpy(target, source, kSize * width);
        continue;
      }
      for (int64_t w = 0; w < width; ++w) {
        std::memcpy(target + kSize * w * copy.to.spatial[kWidth],
                    source + kSize * w * copy.from.spatial[kWidth], kSize);
      }
    }
  }
}

/// A copy between two equal layouts without gaps is one of a single row.
Copy with_longest_rows(const Copy& copy) {
  const auto strides = [](const Layout& layout) {
    const auto [depth, height, width] = layout.spatial;
    return View::Extents{layout.outer, layout.channel, depth, height, width};
  };
  const View to{copy.sizes, strides(copy.to)};
  if (strides(copy.from) != to.strides || to.min_offset() < 0 || to.max_offset() >= to.elements()) {
    return copy;
  }
  const Layout row{.spatial = {0, 0, 1}};
  return {copy.dtype, {1, 1, 1, 1, to.elements()}, row, row};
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
    return concat(made_once([] { return model_name(); }), ", threads=", threads_of(context));
  }
  /// That of copy_elements, which is one thread's scalar loop and so far below the memory's.
  [[nodiscard]] double bandwidth() const override { return 2.5e9; }

  void upload(const void* host, void* device, std::size_t bytes, const Context&) override {
    std::memcpy(device, host, bytes);
  }
  void download(const void* device, void* host, std::size_t bytes, const Context&) override {
    std::memcpy(host, device, bytes);
  }
  void fill_pattern(std::span<const std::byte> block, std::span<std::byte> device,
                    const Context&) override {
    for (std::size_t done = 0; done < device.size(); done += block.size()) {
      std::memcpy(&device[done], block.data(), std::min(block.size(), device.size() - done));
    }
  }
  [[nodiscard]] CopyFunction build_copy(const Copy& copy) override {
    return [copy = with_longest_rows(copy)](const void* from, void* to, const Context&) {
      visit_dtype(copy.dtype, [&]<class T>(T) {
        copy_elements<sizeof(T)>(copy, static_cast<const std::byte*>(from),
                                 static_cast<std::byte*>(to));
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
  return made_once([] { return Host(); });
}

}  // namespace faltung::cpu
