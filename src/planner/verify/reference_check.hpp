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
  // The sample of each operand that is written, by rising offset.
  std::vector<std::pair<Operand, std::vector<int64_t>>> offsets_;
  std::vector<double> exact_;  // For all of those in turn.
};

}  // namespace faltung
