#include "backends/gpu/backend.hpp"

#include <algorithm>
#include <memory>

#include "backends/gpu/execute.hpp"
#include "backends/gpu/families/causal/decode.hpp"
#include "backends/gpu/families/elementwise/copy.hpp"
#include "backends/gpu/families/gap_repair/program.hpp"
#include "backends/gpu/runtime/cuda.hpp"
#include "backends/gpu/runtime/kernel_cache.hpp"

namespace faltung::gpu {
namespace {

using Owned = std::unique_ptr<void, Driver::Result (*)(Driver::Handle)>;

Owned make_event(const Driver& driver) {
  Driver::Handle event = nullptr;
  driver.check(driver.create_event(&event, 0), "create an event");
  return {event, driver.destroy_event};
}

}  // namespace

const Driver& driver_for(Device::Kind kind) {
  return kind == Device::Kind::cuda ? cuda_driver() : hip_driver();
}

Gpu& Gpu::at(Device device) {
  const Driver& driver = driver_for(device.kind);
  static std::mutex mutex;
  static auto* const gpus = new std::map<std::pair<Device::Kind, int>, Gpu*>();
  const std::scoped_lock lock(mutex);
  const std::pair key(device.kind, device.index);
  if (!gpus->contains(key)) {
    gpus->emplace(key, new Gpu(device, target_for(driver.describe(device.index))));
  }
  return *gpus->at(key);
}

Gpu::Gpu(Device device, Target target)
    : driver_(driver_for(device.kind)),
      description_(driver_.describe(device.index)),
      target_(std::move(target)),
      selection_(driver_.open(device.index)) {}

Gpu::Scope::Scope(const Gpu& gpu) : gpu_(gpu) {
  const Driver& driver = gpu.driver_;
  driver.check(driver.selected(&before_), "tell the current device");
  if (before_ != gpu.selection_)
    driver.check(driver.select(gpu.selection_), "switch to the device");
  driver.exchange_capture_mode(&capture_mode_);
}

Gpu::Scope::~Scope() {
  gpu_.driver_.exchange_capture_mode(&capture_mode_);
  if (before_ != gpu_.selection_) gpu_.driver_.select(before_);
}

Driver::Handle Gpu::function(const KernelSource& source) {
  std::unique_lock lock(mutex_);
  auto& entry = functions_[source];
  // Deferred: the first thread that waits for it does the work, outside the lock.
  if (!entry.valid()) entry = std::async(std::launch::deferred, &Gpu::load, this, source);
  const auto function = entry;
  lock.unlock();
  try {
    return function.get();
  } catch (const OutOfMemoryError&) {
    lock.lock();
    functions_.erase(source);  // There may be room next time.
    throw;
  }
}

bool Gpu::has(const KernelSource& source) {
  std::unique_lock lock(mutex_);
  if (const auto entry = functions_.find(source); entry != functions_.end()) {
    return entry->second.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }
  lock.unlock();
  return KernelCache::global().has(source, target_);
}

Driver::Handle Gpu::load(const KernelSource& source) const {
  const std::string code = KernelCache::global().code(source, target_);
  const Scope scope(*this);
  Driver::Handle module = nullptr;
  Driver::Handle function = nullptr;
  driver_.check(driver_.load_module(&module, code.data()), "load a kernel");
  driver_.check(driver_.module_function(&function, module, source.name.c_str()), "find a kernel");
  driver_.check(driver_.allow_shared_memory(function, hardware().shared_bytes),
                "allow a kernel its shared memory");
  return function;
}

void* Gpu::allocate(std::size_t bytes, Device /*device*/, void* stream) {
  const Scope scope(*this);
  void* block = nullptr;
  if (!description_.memory_pools && is_capturing({.stream = stream})) {
    throw UnsupportedError("this GPU has no memory pools, so a captured graph cannot allocate");
  }
  const Driver::Result result = description_.memory_pools
                                    ? driver_.allocate_in_order(&block, bytes, stream)
                                    : driver_.allocate_now(&block, bytes);
  if (result == Driver::kOutOfMemory) return nullptr;
  driver_.check(result, "allocate memory");
  return block;
}

void Gpu::deallocate(void* block, Device /*device*/, void* stream) noexcept {
  try {
    const Scope scope(*this);
    if (description_.memory_pools) {
      driver_.free_in_order(block, stream);
    } else {
      driver_.synchronize(stream);  // Work that is still queued may use the block.
      driver_.free_now(block);
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a lost context took the block with it.
  }
}

void Gpu::copy_and_wait(const void* from, void* to, std::size_t bytes,
                        const Context& context) const {
  const Scope scope(*this);
  driver_.check(driver_.copy(to, from, bytes, context.stream), "copy memory");
  driver_.check(driver_.synchronize(context.stream), "finish its work");
}

void Gpu::upload(const void* host, void* device, std::size_t bytes, const Context& context) {
  copy_and_wait(host, device, bytes, context);
}

void Gpu::download(const void* device, void* host, std::size_t bytes, const Context& context) {
  copy_and_wait(device, host, bytes, context);
}

void Gpu::fill_pattern(std::span<const std::byte> block, std::span<std::byte> device,
                       const Context& context) {
  upload(block.data(), device.data(), std::min(block.size(), device.size()), context);
  const Scope scope(*this);
  for (std::size_t done = block.size(); done < device.size(); done *= 2) {
    const std::size_t bytes = std::min(done, device.size() - done);
    driver_.check(driver_.copy(&device[done], device.data(), bytes, context.stream), "copy memory");
  }
}

CopyFunction Gpu::build_copy(const Copy& copy) {
  return [run = executable(*this, copy_program(copy)).run](const void* from, void* to,
                                                           const Context& context) {
    run({.x = const_cast<void*>(from), .y = to}, nullptr, context);
  };
}

Executable Gpu::build_gather(const Gather& gather) {
  return executable(*this, gather_program(gather));
}

Executable Gpu::build_gap_repair(const GapRepair& repair, DType dtype) {
  return executable(*this, gap_repair_program(repair, dtype));
}

DecodeFunction Gpu::build_decode(const Decode& decode, DType dtype) {
  return decoder(*this, decode_program(decode, dtype));
}

NormCandidate Gpu::offer_norm(const Norm& norm) { return norm_candidate(*this, norm); }

bool Gpu::is_capturing(const Context& context) const {
  const Scope scope(*this);
  int status = 0;
  return driver_.capture_status(context.stream, &status) != Driver::kSuccess || status != 0;
}

void Gpu::outside_capture(const Context& context, const std::function<void(const Context&)>& work) {
  if (!is_capturing(context)) return work(context);
  const Scope scope(*this);
  Driver::Handle stream = nullptr;
  driver_.check(driver_.create_stream(&stream, Driver::kNonBlockingStream), "create a stream");
  const Owned owner(stream, driver_.destroy_stream);
  // The caller's allocator would give out the graph's memory, which may hold another graph's
  // values.
  work({.stream = stream, .check_interrupt = context.check_interrupt});
  driver_.check(driver_.synchronize(stream), "finish its work");
}

double Gpu::time(const std::function<void()>& work, const Context& context) {
  const Scope scope(*this);
  const Owned start = make_event(driver_);
  const Owned end = make_event(driver_);
  driver_.check(driver_.record_event(start.get(), context.stream), "record an event");
  work();
  driver_.check(driver_.record_event(end.get(), context.stream), "record an event");
  driver_.check(driver_.await_event(end.get()), "finish its work");
  float milliseconds = 0;
  driver_.check(driver_.milliseconds(&milliseconds, start.get(), end.get()), "read a time");
  return 1e-3 * milliseconds;
}

}  // namespace faltung::gpu
