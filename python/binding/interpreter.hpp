// Living beside Python's interpreter: its lock, its signals and its exit.
//
// Before 3.14, Python ends a daemon thread that asks for the GIL during the exit by unwinding its
// stack. No C++ frame survives that: destructors would touch Python without the GIL. So each place
// that asks for the GIL or runs Python code is noexcept, which turns the unwinding into
// std::terminate, and a handler there puts the thread to sleep for good, as Python 3.14 does.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include <exception>
#include <functional>
#include <new>

#include "faltung/context.hpp"
#include "faltung/error.hpp"

namespace faltung::python {

/// Call it once, on import.
void prepare_for_exit();

/// `function(*arguments)`, on a thread that Python may end meanwhile.
nanobind::object call_python(nanobind::handle function, nanobind::handle arguments);

/// The same function, for C++ code that calls it on threads that Python may end.
nanobind::callable exit_safe(const nanobind::callable& function);

/// Whatever goes wrong in the library comes out of this as an Error.
template <class Work>
void without_gil(const Work& work) {
  try {
    const nanobind::gil_scoped_release unlocked;
    work();
  } catch (const Error&) {
    throw;
  } catch (const nanobind::python_error&) {
    throw;
  } catch (const std::bad_alloc&) {
    throw OutOfMemoryError("the host has no memory left");
  } catch (const std::exception& error) {
    throw Error(error.what());
  }
}

/// Takes a count of bytes, and returns what owns so many and their address, or None.
using Borrow =
    nanobind::typed<nanobind::callable,
                    std::optional<std::pair<nanobind::object, std::uintptr_t>>(std::size_t)>;

/// Runs `work` without the GIL, in a context that a signal or Python's exit interrupts. Memory
/// comes from `borrow`.
void interruptibly(const Borrow& borrow, void* stream, int threads,
                   const std::function<void(const Context&)>& work);

}  // namespace faltung::python
