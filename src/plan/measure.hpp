// Timing plans on scratch tensors, so that the caller's are never touched.
#pragma once

#include <deque>

#include "core/backend.hpp"
#include "faltung/planner.hpp"

namespace faltung {

/// Random operands with a problem's strides and alignment, and a stopwatch.
class Testbed {
 public:
  /// Throws OutOfMemoryError.
  Testbed(const Problem& problem, Device device, const Context& context);

  /// Seconds for one run: the least of a few trials, or of fewer if the plan is clearly slower than
  /// `time_to_beat`. Throws OutOfMemoryError if there is no room for its workspace.
  double time(const Plan& plan, double time_to_beat);

 private:
  void* add_tensor(const View& shape, DType dtype, int alignment);

  Device device_;
  Context context_;
  std::deque<Buffer> buffers_;
  Operands operands_;
};

}  // namespace faltung
