// Holding plans against the reference.
#pragma once

#include <limits>
#include <vector>

#include "plan/measure.hpp"

namespace faltung {

/// Random operands on a device, and what the reference makes of them in fp64.
///
/// A row is one index along the first axis of what the pass writes: a sample, or a filter. If all
/// rows would take more than `multiply_adds`, only some are kept, from the first to the last.
class Answer {
 public:
  /// Throws OutOfMemoryError.
  Answer(const Problem& problem, Device device, const Context& context,
         double multiply_adds = std::numeric_limits<double>::infinity());

  /// Runs a plan for the same problem, and returns its relative error.
  [[nodiscard]] double error_of(const Plan& plan) const;

 private:
  Testbed testbed_;
  std::vector<int64_t> rows_;
  std::vector<double> exact_;
};

}  // namespace faltung
