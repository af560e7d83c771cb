// Holding plans against the reference.
#pragma once

#include <limits>
#include <vector>

#include "planner/testbed.hpp"

namespace faltung {

/// Random operands on a device, and what the definition makes of them in fp64.
///
/// If all results would take more than `multiply_adds`, it keeps a sample: short runs that are
/// spread from the first element to the last.
class ReferenceCheck {
 public:
  /// Throws OutOfMemoryError.
  ReferenceCheck(const Problem& problem, Device device, const Context& context,
                 double multiply_adds = std::numeric_limits<double>::infinity());

  /// Runs a plan for the same problem, and returns its relative error.
  [[nodiscard]] double error_of(const Plan& plan) const;

 private:
  Testbed testbed_;
  std::vector<int64_t> results_;  // Offsets in the operand that is written, rising.
  std::vector<int64_t> biases_;   // The same in the bias, if its gradient is written.
  std::vector<double> exact_;     // For both in turn.
};

}  // namespace faltung
