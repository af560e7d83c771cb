// An Apple GPU as a device, through the host that has been attached.
#include <algorithm>
#include <atomic>
#include <cstring>

#include "backends/metal/program.hpp"
#include "support/stopwatch.hpp"
#include "support/text.hpp"

namespace faltung::metal {
namespace {

/// They fill any Apple GPU. With more jobs, each threadgroup takes several.
constexpr int64_t kMostThreadgroups = 4096;

struct KernelFile {
  const char* name;
  const char* text;
};

constexpr std::array kKernelFiles{
#include "metal_files.inc"
};

int64_t buffer_of(const void* address) {
  return reinterpret_cast<std::intptr_t>(address) >> kOffsetBits;
}
int64_t offset_of(const void* address) {
  return reinterpret_cast<std::intptr_t>(address) % (int64_t{1} << kOffsetBits);
}

[[noreturn]] void lacks(const char* what) {
  throw UnsupportedError(concat("Metal has no kernel for ", what));
}

class Metal final : public Backend {
 public:
  Metal(std::unique_ptr<Host> host, std::string description)
      : host_(std::move(host)), description_(std::move(description)) {}

  [[nodiscard]] Host& host() const { return *host_; }

  void* allocate(std::size_t bytes, Device /*device*/, void* /*stream*/) override {
    if (bytes >> kOffsetBits != 0) return nullptr;
    return reinterpret_cast<void*>(host_->allocate(bytes) << kOffsetBits);
  }
  void deallocate(void* block, Device /*device*/, void* /*stream*/) noexcept override {
    host_->release(buffer_of(block));
  }

  [[nodiscard]] std::string description(const Context&) const override { return description_; }
  /// That of the smallest Apple GPUs.
  [[nodiscard]] double bandwidth() const override { return 60e9; }
  [[nodiscard]] bool is_tested() const override { return false; }

  void upload(const void* host, void* device, std::size_t bytes, const Context&) override {
    host_->upload(buffer_of(device), offset_of(device),
                  {static_cast<const std::byte*>(host), bytes});
  }
  void download(const void* device, void* host, std::size_t bytes, const Context&) override {
    host_->download(buffer_of(device), offset_of(device), {static_cast<std::byte*>(host), bytes});
  }
  void fill_pattern(std::span<const std::byte> block, std::span<std::byte> device,
                    const Context& context) override {
    constexpr std::size_t kBytesAtOnce = 8 << 20;
    std::vector<std::byte> repeats;
    while (repeats.size() < std::min(device.size(), kBytesAtOnce))
      repeats.insert(repeats.end(), block.begin(), block.end());
    for (std::size_t done = 0; done < device.size(); done += repeats.size()) {
      upload(repeats.data(), device.data() + done, std::min(repeats.size(), device.size() - done),
             context);
    }
  }

  [[nodiscard]] CopyFunction build_copy(const Copy& copy) override {
    if (std::min(copy.from.alignment, copy.to.alignment) < size_of(copy.dtype))
      lacks("an unaligned tensor");
    return [run = executable(copy.dtype, {copy_launch(copy)}).run](const void* from, void* to,
                                                                   const Context& context) {
      run({.x = const_cast<void*>(from), .y = to}, nullptr, context);
    };
  }
  // PyTorch's own operators, which are all that reaches this device, need none of these.
  [[nodiscard]] Executable build_gather(const Gather&) override { lacks("sequences"); }
  [[nodiscard]] Executable build_gap_repair(const GapRepair&, DType) override {
    lacks("sequences");
  }
  [[nodiscard]] DecodeFunction build_decode(const Decode&, DType) override { lacks("decoding"); }
  [[nodiscard]] NormCandidate offer_norm(const Norm&) override { lacks("a norm or an activation"); }

  double time(const std::function<void()>& work, const Context&) override {
    host_->wait();
    const Stopwatch stopwatch;
    work();
    host_->wait();
    return stopwatch.seconds();
  }

 private:
  std::unique_ptr<Host> host_;
  std::string description_;
};

std::atomic<Metal*> attached = nullptr;

Metal& device() {
  if (attached == nullptr) {
    throw UnsupportedError(
        "only faltung's drop-in for PyTorch reaches an Apple GPU, with FALTUNG_METAL=1");
  }
  return *attached;
}

}  // namespace

std::string source(DType dtype) {
  if (dtype != DType::f32 && size_of(dtype) != 2) lacks(std::string(to_string(dtype)).c_str());
  const char* const name = dtype == DType::f32 ? "F32" : dtype == DType::f16 ? "F16" : "BF16";
  std::string text =
      concat("#include <metal_stdlib>\nusing namespace metal;\n#define FALTUNG_", name, '\n');
  for (const KernelFile& file : kKernelFiles) text += file.text;
  return text;
}

void attach(std::unique_ptr<Host> host, std::string description) {
  auto metal = std::make_unique<Metal>(std::move(host), std::move(description));
  if (Metal* none = nullptr; attached.compare_exchange_strong(none, metal.get()))
    std::ignore = metal.release();
}

Backend& backend() { return device(); }

Executable executable(DType dtype, const std::vector<Launch>& launches,
                      std::size_t workspace_size) {
  const auto run = [&host = device().host(), dtype, launches](
                       const Operands& operands, std::byte* workspace, const Context&) {
    for (auto [kernel, parameters, roles] : launches) {
      Host::Launch launch{
          .dtype = dtype,
          .kernel = kernel,
          .parameters = std::vector<int64_t>(sizeof(parameters) / sizeof(int64_t)),
          .threads = std::min<int64_t>(parameters.jobs, kMostThreadgroups) * kernels::kThreads,
          .group_size = kernels::kThreads};
      for (std::size_t i = 0; i < kernels::kBuffers; ++i) {
        const void* const address = i < roles.size() ? member(operands, roles.at(i)) : workspace;
        launch.buffers.push_back(buffer_of(address));
        parameters.offsets[i] = offset_of(address);
      }
      std::memcpy(launch.parameters.data(), &parameters, sizeof(parameters));
      host.launch(launch);
    }
  };
  return {run, workspace_size};
}

}  // namespace faltung::metal
