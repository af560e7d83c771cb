// The signature of a call from Python.
#pragma once

#include <nanobind/nanobind.h>

#include "api/call_cache.hpp"

namespace faltung::python {

/// Adds None, an integer, a string, a Tensor, or lists, tuples and dicts of those, with their
/// types. Returns false for anything else.
bool add_value(Signature& signature, nanobind::handle value, int depth = 0);

}  // namespace faltung::python
