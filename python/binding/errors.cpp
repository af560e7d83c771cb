#include "errors.hpp"

namespace faltung::python {

namespace nb = nanobind;

void bind_errors(nb::module_& module) {
  // Later translators are asked first, so a base class comes before those derived from it.
  const nb::exception<Error> error(module, "Error", PyExc_RuntimeError);
  const nb::exception<ArgumentError> argument(module, "ArgumentError",
                                              nb::make_tuple(error, nb::handle(PyExc_ValueError)));
  const nb::exception<UnsupportedError> unsupported(module, "UnsupportedError", error);
  const nb::exception<OutOfMemoryError> memory(
      module, "OutOfMemoryError", nb::make_tuple(error, nb::handle(PyExc_MemoryError)));
}

nb::object to_python(const Error& error) {
  const char* name = "Error";
  if (dynamic_cast<const ArgumentError*>(&error) != nullptr) name = "ArgumentError";
  if (dynamic_cast<const UnsupportedError*>(&error) != nullptr) name = "UnsupportedError";
  if (dynamic_cast<const OutOfMemoryError*>(&error) != nullptr) name = "OutOfMemoryError";
  return nb::module_::import_("faltung._core").attr(name)(error.what());
}

}  // namespace faltung::python
