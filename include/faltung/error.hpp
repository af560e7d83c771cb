#pragma once

#include <stdexcept>

#include "faltung/export.h"

namespace faltung {

/// The base of everything that the library throws.
class FALTUNG_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A bad argument. The message names it, what was expected and what came. No output was touched.
class FALTUNG_API ArgumentError : public Error {
 public:
  using Error::Error;
};

/// The arguments are sound, but nothing here serves them: the device or a library is missing, or no
/// solver that the policy allows takes the problem. No output was touched.
class FALTUNG_API UnsupportedError : public Error {
 public:
  using Error::Error;
};

/// The allocator could not provide a workspace. No output was touched.
class FALTUNG_API OutOfMemoryError : public Error {
 public:
  using Error::Error;
};

}  // namespace faltung
