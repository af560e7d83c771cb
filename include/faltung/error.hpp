#pragma once

#include <stdexcept>

namespace faltung {

/// The base of everything that the library throws.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A bad argument. The message names it, what was expected and what came. No output was touched.
class ArgumentError : public Error {
 public:
  using Error::Error;
};

/// The allocator could not provide a workspace. No output was touched.
class OutOfMemoryError : public Error {
 public:
  using Error::Error;
};

}  // namespace faltung
