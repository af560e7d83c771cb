#pragma once

#include <cstddef>
#include <vector>

#include "backends/backend.hpp"

namespace faltung::testing {

/// A tensor on a device, with NaN in the gaps between its elements and in guard zones around it.
///
/// A stray read that is used shows as NaN, and a stray write shows in `intact`. AddressSanitizer is
/// told of the guards too. FALTUNG_TEST_GUARD=0 leaves them out, for a GPU memory checker.
class Guarded {
 public:
  Guarded(const View& shape, DType dtype, int alignment, Device device);
  ~Guarded();
  Guarded(const Guarded&) = delete;
  Guarded& operator=(const Guarded&) = delete;

  [[nodiscard]] void* data() const;

  /// Sets the elements, in logical order, rounding them to the dtype. No values means all NaN.
  void write(const std::vector<double>& values);
  std::vector<double> read();
  /// Whether, at the last `read`, all that is not an element was as `write` left it.
  [[nodiscard]] bool intact() const { return intact_; }

 private:
  /// Opens or closes the guards to the host.
  void set_guards_open(bool open) const;

  DType dtype_;
  Device device_;
  std::size_t first_;  // In bytes, as are the others.
  std::size_t begin_;
  std::size_t end_;
  Buffer buffer_;
  std::vector<std::size_t> offsets_;
  bool intact_ = true;
};

}  // namespace faltung::testing
