// One GPU: its context, its loaded kernels, and the services that the planner needs.
#pragma once

#include <future>
#include <map>
#include <mutex>

#include "backends/gpu/hardware.hpp"
#include "backends/gpu/runtime/compiler.hpp"
#include "backends/gpu/runtime/driver.hpp"
#include "core/backend.hpp"

namespace faltung::gpu {

class Gpu final : public Backend {
 public:
  /// Lives as long as the process. Throws Error if there is no such GPU.
  static Gpu& at(int index);

  /// Makes the GPU's primary context, which frameworks use too, current in this thread for a while.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    bool pushed_ = false;
  };

  [[nodiscard]] const Hardware& hardware() const { return hardware_; }

  /// Compiles and loads a kernel, once. It is never unloaded, since a captured graph may hold it.
  Driver::Handle function(const KernelSource& source);

  void* allocate(std::size_t bytes, Device device, void* stream) override;
  void deallocate(void* block, Device device, void* stream) noexcept override;
  [[nodiscard]] std::string description(const Context&) const override { return name_; }
  [[nodiscard]] double bandwidth() const override { return hardware_.bandwidth; }
  void upload(const void* host, void* device, std::size_t bytes, const Context& context) override;
  void download(const void* device, void* host, std::size_t bytes, const Context& context) override;
  void tile(std::span<const std::byte> block, std::span<std::byte> device,
            const Context& context) override;
  [[nodiscard]] CopyFunction build_copy(const Copy& copy) override;
  [[nodiscard]] bool can_time(const Context& context) const override;
  double time(const std::function<void()>& work, const Context& context) override;

 private:
  explicit Gpu(int index);
  [[nodiscard]] Driver::Handle load(const KernelSource& source) const;
  void copy_and_wait(const void* from, void* to, std::size_t bytes, const Context& context) const;

  std::string name_;
  Hardware hardware_;
  Driver::Handle context_ = nullptr;
  std::mutex mutex_;
  std::map<KernelSource, std::shared_future<Driver::Handle>> functions_;
};

}  // namespace faltung::gpu
