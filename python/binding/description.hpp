// A call as one JSON object, which holds all but its device and its addresses:
//
//   {"operation": "forward", "dtype": "f32",
//    "tensors": [{"name": "x", "sizes": [8, 3, 32], "strides": [96, 32, 1]}, ...],
//    "stride": [1], "padding": [[2, 0]], "dilation": [1], "output_padding": [0], "groups": 1,
//    "transposed": false, "threads": 2, "search": "measure", "deterministic": false,
//    "transforms": false, "max_workspace": 4294967296, "vendor": true, "solvers": ""}
//
// It may also have "tf32", which is false otherwise.
//
// Text can lie in a program that XLA has compiled and stored, and can come from code that was built
// apart from faltung, as Paddle's shim is.
#pragma once

#include <string>
#include <string_view>

#include "api/call.hpp"

namespace faltung::python {

struct Description {
  Operation operation = Operation::forward;
  NamedTensors tensors;
  ConvOptions options;
  Policy policy;
  int threads = 0;
  std::string summary;  ///< Such as "forward f32 x=8x3x32 w=4x3x3 y=8x4x32".
};

/// Of a key that comes twice, the later value counts. Throws if a key is missing or wrong.
Description parse_description(std::string_view text, Device device);

}  // namespace faltung::python
