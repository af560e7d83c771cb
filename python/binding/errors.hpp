// The library's errors as Python's exceptions.
#pragma once

#include <nanobind/nanobind.h>

#include "faltung/error.hpp"

namespace faltung::python {

/// Call it once, on import.
void bind_errors(nanobind::module_& module);

/// An exception of the same kind, which has not been raised.
nanobind::object to_python(const Error& error);

/// `work()` as Python's C API returns things: a new reference, or null with an exception set.
template <class Work>
PyObject* to_c_api(const Work& work) noexcept {
  try {
    return work().release().ptr();
  } catch (nanobind::python_error& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

}  // namespace faltung::python
