#include "handler.hpp"

#include <memory>
#include <span>
#include <vector>

#include "../pools.hpp"
#include "../shim.hpp"
#include "allocator.hpp"

namespace faltung::python {
namespace {

/// XLA runs custom calls on many threads, and OpenMP would give each of those a team of its own.
class XlaPool final : public QueuePool {
 public:
  explicit XlaPool(const xla::CallFrame& frame) : frame_(frame) {}

 private:
  void submit(int /*helper*/, std::function<void()> task) override {
    using Task = std::function<void()>;
    xla::Schedule schedule{
        .ctx = frame_.ctx,
        .task = [](void* data) { (*std::unique_ptr<Task>(static_cast<Task*>(data)))(); },
        .data = new Task(std::move(task))};
    // Without a pool the caller does all the work.
    if (xla::has_failed(*frame_.api, frame_.api->schedule(&schedule))) {
      delete static_cast<Task*>(schedule.data);
    }
  }

  const xla::CallFrame& frame_;
};

xla::Error* error_of(const xla::CallFrame& frame, const char* message) {
  xla::CreateError error{.message = message, .errc = xla::kInternalError};
  return frame.api->create_error(&error);
}

xla::Error* convolve(const xla::CallFrame& frame, Device device, const Context& context) {
  std::vector<void*> addresses;
  for (const xla::Buffers* list : {&frame.args, &frame.rets}) {
    for (const xla::Buffer* buffer : std::span(list->args, list->size))
      addresses.push_back(buffer->data);
  }
  const auto [text, length] = *frame.attrs.attrs[0];
  const Shim::Refusal refusal = Shim::of_jax().run({text, length}, device, addresses, context);
  return refusal ? error_of(frame, refusal->c_str()) : nullptr;
}

xla::Error* convolve_on_cpu(const xla::CallFrame& frame) {
  XlaPool pool(frame);
  return convolve(frame, Device::cpu(), {.pool = &pool});
}

xla::Error* convolve_on_cuda(const xla::CallFrame& frame) {
  xla::GetDeviceOrdinal gpu{.ctx = frame.ctx};
  if (xla::Error* error = frame.api->get_device_ordinal(&gpu)) return error;
  xla::GetStream queue{.ctx = frame.ctx};
  if (xla::Error* error = frame.api->get_stream(&queue)) return error;
  XlaAllocator allocator(frame);
  return convolve(frame, Device::cuda(gpu.device_ordinal),
                  {.stream = queue.stream, .allocator = &allocator});
}

/// XLA calls a handler to execute it, and also to ask for its version and traits.
xla::Error* handle(const xla::CallFrame& frame,
                   xla::Error* (*execute)(const xla::CallFrame&)) noexcept try {
  xla::Extension* const extension = frame.header.extension_start;
  if (extension == nullptr || extension->type != xla::kMetadataExtension) return execute(frame);
  xla::Metadata& metadata = *reinterpret_cast<xla::MetadataExtension*>(extension)->metadata;
  metadata.api_version = {.major_version = xla::kMajorVersion, .minor_version = xla::kMinorVersion};
  // The only trait would let XLA record the call in a command buffer. A replay would then keep a
  // plan that tuning has replaced, and a workspace that has been handed back.
  metadata.traits = 0;
  return nullptr;
} catch (const std::exception& error) {
  return error_of(frame, error.what());
}

}  // namespace

xla::Error* handle_xla_cpu_call(xla::CallFrame* frame) noexcept {
  return handle(*frame, convolve_on_cpu);
}

xla::Error* handle_xla_cuda_call(xla::CallFrame* frame) noexcept {
  return handle(*frame, convolve_on_cuda);
}

}  // namespace faltung::python
