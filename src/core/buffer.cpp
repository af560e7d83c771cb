#include "core/backend.hpp"
#include "core/text.hpp"

namespace faltung {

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
