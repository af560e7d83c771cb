// A GPU's memory from XLA's pool, which by default has taken three quarters of it.
#pragma once

#include <unordered_map>

#include "faltung/context.hpp"
#include "xla_ffi.hpp"

namespace faltung::python {

/// It serves one custom call, on that call's thread. What the pool cannot give comes from the
/// memory that XLA has left to the driver.
class XlaAllocator final : public Allocator {
 public:
  explicit XlaAllocator(const xla::CallFrame& frame) : frame_(frame) {}

  void* allocate(std::size_t bytes, Device device, void* stream) override;
  void deallocate(void* block, Device device, void* stream) noexcept override;

 private:
  void* from_pool(std::size_t bytes);

  const xla::CallFrame& frame_;
  /// What hands each of the pool's blocks back, by the address that was given out.
  std::unordered_map<void*, xla::Free> loans_;
};

}  // namespace faltung::python
