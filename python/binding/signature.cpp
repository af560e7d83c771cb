#include "signature.hpp"

#include <nanobind/stl/string_view.h>

#include <bit>

namespace faltung::python {

namespace nb = nanobind;

bool add_value(Signature& signature, nb::handle value, int depth) {
  constexpr int kMaxDepth = 5;  // A list may hold itself.
  const auto add_items = [&](const auto& items) {
    signature.add(items.size());
    for (const nb::handle item : items) {
      if (depth == kMaxDepth || !add_value(signature, item, depth + 1)) return false;
    }
    return true;
  };
  const PyTypeObject* const type = Py_TYPE(value.ptr());
  // Most of a signature is these, and a training step can wait for the host.
  if (type == &PyBool_Type || value.is_none()) {
    signature.add(reinterpret_cast<std::intptr_t>(value.ptr()));
    return true;
  }
  signature.add(reinterpret_cast<std::intptr_t>(type));
  if (int64_t number = 0;
      (type == &PyLong_Type || PyIndex_Check(value.ptr()) != 0) && nb::try_cast(value, number)) {
    signature.add(number);
    return true;
  }
  if (type == &PyFloat_Type) {
    signature.add(std::bit_cast<int64_t>(nb::cast<double>(value)));
    return true;
  }
  if (nb::isinstance<nb::tuple>(value)) return add_items(nb::borrow<nb::tuple>(value));
  if (nb::isinstance<nb::list>(value)) return add_items(nb::borrow<nb::list>(value));
  if (nb::isinstance<nb::dict>(value)) return add_items(nb::borrow<nb::dict>(value).items());

  if (std::string_view text; nb::isinstance<nb::str>(value) && nb::try_cast(value, text)) {
    signature.add(text);
  } else if (nb::isinstance<Tensor>(value)) {
    signature.add(*nb::inst_ptr<Tensor>(value));
  } else {
    return false;
  }
  return true;
}

}  // namespace faltung::python
