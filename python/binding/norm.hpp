#pragma once

#include <nanobind/nanobind.h>

namespace faltung::python {

void bind_norm(nanobind::module_& module);

}  // namespace faltung::python
