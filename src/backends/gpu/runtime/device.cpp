#include "backends/gpu/runtime/device.hpp"

#include <algorithm>
#include <array>
#include <memory>

#include "backends/gpu/copy.hpp"
#include "backends/gpu/runtime/execute.hpp"
#include "backends/gpu/runtime/kernel_cache.hpp"
#include "core/text.hpp"

namespace faltung::gpu {
namespace {

/// The share of the memory bus's rate that a plain copy reaches.
constexpr double kBusEfficiency = 0.9;

using Event = std::unique_ptr<void, Driver::Result (*)(Driver::Handle)>;

Event make_event() {
  Driver::Handle event = nullptr;
  driver().check(driver().create_event(&event, 0), "create an event");
  return {event, driver().destroy_event};
}

}  // namespace

Gpu& Gpu::at(int index) {
  static std::mutex mutex;
  static auto* const gpus = new std::map<int, Gpu*>();
  const std::scoped_lock lock(mutex);
  if (!gpus->contains(index)) gpus->emplace(index, new Gpu(index));
  return *gpus->at(index);
}

Gpu::Gpu(int index) {
  const Driver& cuda = driver();
  int count = 0;
  cuda.check(cuda.device_count(&count), "count its devices");
  if (index < 0 || index >= count) reject("device", concat("a GPU index below ", count), index);
  int device = 0;
  cuda.check(cuda.device(&device, index), "find the device");
  cuda.check(cuda.primary_context(&context_, device), "open the device");

  std::array<char, 256> name{};
  cuda.check(cuda.device_name(name.data(), name.size(), device), "name the device");
  name_ = name.data();
  const auto read = [&](Driver::Attribute attribute) {
    int value = 0;
    cuda.check(cuda.device_attribute(&value, attribute, device), "describe the device");
    return value;
  };
  const double bus_bytes_per_cycle = 2 * read(Driver::kMemoryBusBits) / 8.0;
  hardware_ = {.capability = 10 * read(Driver::kMajor) + read(Driver::kMinor),
               .multiprocessors = read(Driver::kMultiprocessors),
               .shared_bytes = read(Driver::kSharedBytesPerBlock),
               .clock = 1e3 * read(Driver::kClockKilohertz),
               .bandwidth = kBusEfficiency * bus_bytes_per_cycle * 1e3 *
                            read(Driver::kMemoryClockKilohertz)};
}

Gpu::Scope::Scope(const Gpu& gpu) {
  Driver::Handle current = nullptr;
  driver().check(driver().current_context(&current), "read the current context");
  if (current == gpu.context_) return;
  driver().check(driver().push_context(gpu.context_), "switch to the device");
  pushed_ = true;
}

Gpu::Scope::~Scope() {
  Driver::Handle popped = nullptr;
  if (pushed_) driver().pop_context(&popped);
}

Driver::Handle Gpu::function(const KernelSource& source) {
  std::unique_lock lock(mutex_);
  auto& entry = functions_[source];
  // Deferred: the first thread that waits for it does the work, outside the lock.
  if (!entry.valid()) entry = std::async(std::launch::deferred, &Gpu::load, this, source);
  const auto function = entry;
  lock.unlock();
  return function.get();
}

Driver::Handle Gpu::load(const KernelSource& source) const {
  const int capability = hardware_.capability;
  const std::string code =
      KernelCache::global().code(source, concat("sm_", capability, capability == 90 ? "a" : ""));
  const Driver& cuda = driver();
  const Scope scope(*this);
  Driver::Handle module = nullptr;
  Driver::Handle function = nullptr;
  cuda.check(cuda.load_module(&module, code.data()), "load a kernel");
  cuda.check(cuda.module_function(&function, module, source.name.c_str()), "find a kernel");
  cuda.check(
      cuda.set_function_attribute(function, Driver::kMaxDynamicSharedBytes, hardware_.shared_bytes),
      "allow a kernel its shared memory");
  return function;
}

void* Gpu::allocate(std::size_t bytes, Device /*device*/, void* stream) {
  const Scope scope(*this);
  void* block = nullptr;
  const Driver::Result result = driver().allocate(&block, bytes, stream);
  if (result == Driver::kOutOfMemory) return nullptr;
  driver().check(result, "allocate memory");
  return block;
}

void Gpu::deallocate(void* block, Device /*device*/, void* stream) noexcept {
  try {
    const Scope scope(*this);
    driver().deallocate(block, stream);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a lost context took the block with it.
  }
}

void Gpu::copy_and_wait(const void* from, void* to, std::size_t bytes,
                        const Context& context) const {
  const Scope scope(*this);
  driver().check(driver().copy(to, from, bytes, context.stream), "copy memory");
  driver().check(driver().synchronize(context.stream), "finish its work");
}

void Gpu::upload(const void* host, void* device, std::size_t bytes, const Context& context) {
  copy_and_wait(host, device, bytes, context);
}

void Gpu::download(const void* device, void* host, std::size_t bytes, const Context& context) {
  copy_and_wait(device, host, bytes, context);
}

void Gpu::tile(std::span<const std::byte> block, std::span<std::byte> device,
               const Context& context) {
  upload(block.data(), device.data(), std::min(block.size(), device.size()), context);
  const Scope scope(*this);
  for (std::size_t done = block.size(); done < device.size(); done *= 2) {
    const std::size_t bytes = std::min(done, device.size() - done);
    driver().check(driver().copy(&device[done], device.data(), bytes, context.stream),
                   "copy memory");
  }
}

CopyFunction Gpu::build_copy(const Copy& copy) {
  return [run = executable(*this, copy_program(copy)).run](const void* from, void* to,
                                                           const Context& context) {
    run({.x = const_cast<void*>(from), .y = to}, nullptr, context);
  };
}

bool Gpu::can_time(const Context& context) const {
  const Scope scope(*this);
  int status = 0;
  return driver().capture_status(context.stream, &status) == Driver::kSuccess && status == 0;
}

double Gpu::time(const std::function<void()>& work, const Context& context) {
  const Driver& cuda = driver();
  const Scope scope(*this);
  const Event start = make_event();
  const Event end = make_event();
  cuda.check(cuda.record_event(start.get(), context.stream), "record an event");
  work();
  cuda.check(cuda.record_event(end.get(), context.stream), "record an event");
  cuda.check(cuda.await_event(end.get()), "finish its work");
  float milliseconds = 0;
  cuda.check(cuda.milliseconds(&milliseconds, start.get(), end.get()), "read a time");
  return 1e-3 * milliseconds;
}

}  // namespace faltung::gpu
