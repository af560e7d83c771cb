#pragma once

#include <nanobind/nanobind.h>

namespace faltung::python {

void bind_metal(nanobind::module_& module);

}  // namespace faltung::python
