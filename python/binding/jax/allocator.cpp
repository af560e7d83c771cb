#include "allocator.hpp"

#include <atomic>
#include <memory>

#include "backends/backend.hpp"
#include "support/stopwatch.hpp"

namespace faltung::python {
namespace {

/// A full pool waits ten seconds before it refuses, and logs its whole state. So for this many
/// seconds after a refusal, the driver is asked first.
constexpr double kSecondsOfShortage = 300;

std::atomic<double> short_until = 0;

}  // namespace

void* XlaAllocator::allocate(std::size_t bytes, Device device, void* stream) {
  const auto from_driver = [&] { return backend_of(device).allocate(bytes, device, stream); };
  const bool is_short = seconds_now() < short_until;
  if (void* const block = is_short ? from_driver() : from_pool(bytes)) return block;
  return is_short ? from_pool(bytes) : from_driver();
}

void* XlaAllocator::from_pool(std::size_t bytes) {
  xla::Allocate request{
      .ctx = frame_.ctx, .size = bytes + kWorkspaceAlignment, .alignment = xla::kMaxAlignment};
  if (xla::has_failed(*frame_.api, frame_.api->allocate(&request))) {
    short_until = seconds_now() + kSecondsOfShortage;
    return nullptr;
  }
  const xla::Free loan{.ctx = frame_.ctx, .size = request.size, .data = request.data};
  void* const block = std::align(kWorkspaceAlignment, bytes, request.data, request.size);
  loans_.emplace(block, loan);
  return block;
}

void XlaAllocator::deallocate(void* block, Device device, void* stream) noexcept {
  if (auto loan = loans_.extract(block)) {
    // The pool is ordered on XLA's stream, so work that is still queued there may use the block.
    xla::has_failed(*frame_.api, frame_.api->free(&loan.mapped()));
  } else {
    backend_of(device).deallocate(block, device, stream);
  }
}

}  // namespace faltung::python
