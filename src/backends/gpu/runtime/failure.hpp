// What a status from a driver or a vendor's library means to the planner.
#pragma once

#include <string>

#include "faltung/error.hpp"

namespace faltung::gpu {

enum class Failure {
  unsupported,    ///< It declines the GPU or the problem, so something else may serve.
  out_of_memory,  ///< The same call may succeed later.
  /// Anything else. So is every failure while a plan runs, since the other two promise that no
  /// output was touched.
  fault,
};

[[noreturn]] inline void fail(Failure failure, const std::string& message) {
  if (failure == Failure::unsupported) throw UnsupportedError(message);
  if (failure == Failure::out_of_memory) throw OutOfMemoryError(message);
  throw Error(message);
}

}  // namespace faltung::gpu
