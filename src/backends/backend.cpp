#include "backends/backend.hpp"
#include "backends/cpu/cpu.hpp"
#include "backends/gpu/gpu.hpp"
#include "backends/metal/metal.hpp"
#include "support/text.hpp"

namespace faltung {

Backend& backend_of(Device device) {
  if (device.kind == Device::Kind::metal) return metal::backend();
  if (device.kind != Device::Kind::cpu) return gpu::backend(device);
  if (device != Device::cpu()) reject("device", "index 0 for the CPU", device.index);
  return cpu::backend();
}

Buffer::Buffer(std::size_t bytes, Device device, const Context& context)
    : allocator_(context.allocator != nullptr ? *context.allocator : backend_of(device)),
      device_(device),
      stream_(context.stream) {
  if (bytes == 0) return;
  void* block = allocator_.allocate(bytes, device, stream_);
  if (block == nullptr) {
    throw OutOfMemoryError(concat("could not allocate ", bytes, " bytes on ", to_string(device)));
  }
  bytes_ = {static_cast<std::byte*>(block), bytes};
}

Buffer::~Buffer() {
  if (!bytes_.empty()) allocator_.deallocate(bytes_.data(), device_, stream_);
}

}  // namespace faltung
