#include "handler.hpp"

#include <memory>
#include <span>
#include <vector>

#include "../pools.hpp"
#include "../shim.hpp"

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
    if (xla::DestroyError failure{.error = frame_.api->schedule(&schedule)};
        failure.error != nullptr) {
      frame_.api->destroy_error(&failure);
      delete static_cast<Task*>(schedule.data);
    }
  }

  const xla::CallFrame& frame_;
};

xla::Error* error_of(const xla::CallFrame& frame, const char* message) {
  xla::CreateError error{.message = message, .errc = xla::kInternalError};
  return frame.api->create_error(&error);
}

xla::Error* convolve(const xla::CallFrame& frame) {
  std::vector<void*> addresses;
  for (const xla::Buffers* list : {&frame.args, &frame.rets}) {
    for (const xla::Buffer* buffer : std::span(list->args, list->size))
      addresses.push_back(buffer->data);
  }
  XlaPool pool(frame);
  const auto [text, length] = *frame.attrs.attrs[0];
  const Shim::Refusal refusal = Shim::of_jax().run({text, length}, addresses, {.pool = &pool});
  return refusal ? error_of(frame, refusal->c_str()) : nullptr;
}

}  // namespace

xla::Error* handle_xla_call(xla::CallFrame* frame) noexcept try {
  xla::Extension* const extension = frame->header.extension_start;
  if (extension == nullptr || extension->type != xla::kMetadataExtension) return convolve(*frame);
  xla::Metadata& metadata = *reinterpret_cast<xla::MetadataExtension*>(extension)->metadata;
  metadata.api_version = {.major_version = xla::kMajorVersion, .minor_version = xla::kMinorVersion};
  metadata.traits = 0;
  return nullptr;
} catch (const std::exception& error) {
  return error_of(*frame, error.what());
}

}  // namespace faltung::python
