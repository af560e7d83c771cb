// One GPU: its loaded kernels, and the services that the planner needs.
#pragma once

#include <future>
#include <map>
#include <mutex>

#include "backends/backend.hpp"
#include "backends/gpu/runtime/driver.hpp"
#include "backends/gpu/runtime/hardware.hpp"
#include "backends/gpu/runtime/target.hpp"

namespace faltung::gpu {

/// Loads the run-time for a kind of GPU on first use. Throws UnsupportedError.
const Driver& driver_for(Device::Kind kind);

class Gpu final : public Backend {
 public:
  /// Lives as long as the process. Throws UnsupportedError if there is no driver, or nothing to
  /// compile for the GPU: even a vendor's kernels need own ones for a bias or a copy.
  static Gpu& at(Device device);
  /// Another view of a GPU, with kernels of its own. They may be PTX for an older architecture.
  Gpu(Device device, Target target);

  /// Makes the GPU the current one in this thread for a while. Meanwhile the thread may load code,
  /// allocate and wait, even if some stream is being captured into a graph.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    const Gpu& gpu_;
    Driver::Selection before_ = 0;
    int capture_mode_ = Driver::kRelaxedCapture;
  };

  [[nodiscard]] const Driver& driver() const { return driver_; }
  [[nodiscard]] const Hardware& hardware() const { return description_.hardware; }
  [[nodiscard]] const Target& target() const { return target_; }

  /// Compiles and loads a kernel, once. It is never unloaded, since a captured graph may hold it.
  Driver::Handle function(const KernelSource& source);
  /// Whether `function` would return without a compiler: the kernel is loaded, or is on disk.
  [[nodiscard]] bool has(const KernelSource& source);

  void* allocate(std::size_t bytes, Device device, void* stream) override;
  void deallocate(void* block, Device device, void* stream) noexcept override;
  [[nodiscard]] std::string description(const Context&) const override { return description_.name; }
  [[nodiscard]] double bandwidth() const override { return hardware().bandwidth; }
  /// The tests have run on Hopper alone.
  [[nodiscard]] bool is_tested() const override { return hardware().capability == 90; }
  void upload(const void* host, void* device, std::size_t bytes, const Context& context) override;
  void download(const void* device, void* host, std::size_t bytes, const Context& context) override;
  void fill_pattern(std::span<const std::byte> block, std::span<std::byte> device,
                    const Context& context) override;
  [[nodiscard]] CopyFunction build_copy(const Copy& copy) override;
  [[nodiscard]] Executable build_gather(const Gather& gather) override;
  [[nodiscard]] Executable build_gap_repair(const GapRepair& repair, DType dtype) override;
  [[nodiscard]] DecodeFunction build_decode(const Decode& decode, DType dtype) override;
  [[nodiscard]] NormCandidate offer_norm(const Norm& norm) override;
  [[nodiscard]] bool is_capturing(const Context& context) const override;
  void outside_capture(const Context& context,
                       const std::function<void(const Context&)>& work) override;
  double time(const std::function<void()>& work, const Context& context) override;

 private:
  [[nodiscard]] Driver::Handle load(const KernelSource& source) const;
  void copy_and_wait(const void* from, void* to, std::size_t bytes, const Context& context) const;

  const Driver& driver_;
  Driver::Description description_;
  Target target_;
  Driver::Selection selection_;
  std::mutex mutex_;
  std::map<KernelSource, std::shared_future<Driver::Handle>> functions_;
};

}  // namespace faltung::gpu
