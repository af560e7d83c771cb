// The host as a device: memory, copies and a stopwatch.
#include <algorithm>
#include <cstring>
#include <new>

#include "backends/cpu/copy.hpp"
#include "backends/cpu/cpu.hpp"
#include "backends/cpu/families/causal/decode.hpp"
#include "backends/cpu/families/norm/phases.hpp"
#include "backends/cpu/gap_repair.hpp"
#include "backends/cpu/gather.hpp"
#include "backends/cpu/hardware.hpp"
#include "backends/cpu/threads.hpp"
#include "support/fork.hpp"
#include "support/stopwatch.hpp"
#include "support/text.hpp"

namespace faltung::cpu {
namespace {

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
  /// A cautious guess for a copy between two layouts.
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
  [[nodiscard]] CopyFunction build_copy(const Copy& copy) override { return copier_for(copy); }
  [[nodiscard]] Executable build_gather(const Gather& gather) override {
    return gatherer_for(gather);
  }
  [[nodiscard]] Executable build_gap_repair(const GapRepair& repair, DType dtype) override {
    return repairer_for(repair, dtype);
  }
  [[nodiscard]] DecodeFunction build_decode(const Decode& decode, DType dtype) override {
    return decoder_for(decode, dtype);
  }
  [[nodiscard]] NormCandidate offer_norm(const Norm& norm) override { return norm_candidate(norm); }

  double time(const std::function<void()>& work, const Context&) override {
    const Stopwatch stopwatch;
    work();
    return stopwatch.seconds();
  }
};

}  // namespace

Backend& backend() {
  return made_once([] { return Host(); });
}

}  // namespace faltung::cpu
