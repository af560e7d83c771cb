// The source text of a kernel's wgmma instruction. It names each register of the sums, so its text
// depends on the tile, which a template cannot express.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "faltung/tensor.hpp"
#include "support/text.hpp"

namespace faltung::gpu::wgmma {

/// Defines `add_product(sums, a, b)`, with which a warpgroup adds one step of a product of 64 rows
/// and so many columns. Each operand is a WgmmaOperand. The lines of a transposed one run along the
/// rows or the columns, which only 16-bit elements can.
inline std::string instruction(DType dtype, int columns, bool a_is_transposed,
                               bool b_is_transposed) {
  const int sums = columns / 2;
  std::vector<std::string> names;
  std::vector<std::string> registers;
  for (int i = 0; i < sums; ++i) {
    names.push_back(concat('%', i));
    registers.push_back(concat("\"+f\"(sums[", i, "])"));
  }
  const bool is_wide = dtype == DType::f32;
  const std::string type = is_wide ? "tf32" : std::string(to_string(dtype));
  const std::string orders =
      is_wide ? "" : concat(", ", int{a_is_transposed}, ", ", int{b_is_transposed});
  const auto pair = [&](int first) {
    return concat("{%", sums + first, ", %", sums + first + 1, '}');
  };
  return concat("inline void add_product(float (&sums)[", sums, "], auto a, auto b) {\n",
                "  asm volatile(\"{ .reg .b64 a, b; mov.b64 a, ", pair(0), "; mov.b64 b, ", pair(2),
                "; wgmma.mma_async.sync.aligned.m64n", columns, is_wide ? "k8" : "k16", ".f32.",
                type, '.', type, " {", join(names, ", "), "}, a, b, 1, 1, 1", orders,
                "; }\"\n    : ", join(registers, ", "),
                "\n    : \"r\"(a.low), \"r\"(a.high), \"r\"(b.low), \"r\"(b.high));\n}\n");
}

}  // namespace faltung::gpu::wgmma
