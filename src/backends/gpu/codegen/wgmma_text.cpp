#include "backends/gpu/codegen/wgmma_text.hpp"

#include <string_view>
#include <vector>

#include "support/text.hpp"

namespace faltung::gpu {
namespace {

/// Such as "{%4, %5}".
std::string operands(int first, int count) {
  std::vector<std::string> names;
  names.reserve(count);
  for (int i = 0; i < count; ++i) names.push_back(concat('%', first + i));
  return concat('{', join(names, ", "), '}');
}

/// The asm operands after the sums are the two words of `b`, and then its `inputs`.
struct LeftOperand {
  std::string_view parameter;
  std::string preparation;
  std::string name;
  std::string_view inputs;
};

std::string product(DType dtype, int columns, const LeftOperand& a, const std::string& orders) {
  const int sums = columns / 2;
  std::vector<std::string> registers;
  registers.reserve(sums);
  for (int i = 0; i < sums; ++i) registers.push_back(concat("\"+f\"(sums[", i, "])"));
  const bool is_wide = dtype == DType::f32;
  const std::string type = is_wide ? "tf32" : std::string(to_string(dtype));
  return concat("inline void add_product(float (&sums)[", sums, "], ", a.parameter, ", auto b) {\n",
                "  asm volatile(\"{ .reg .b64 a, b; ", a.preparation, "mov.b64 b, ",
                operands(sums, 2), "; wgmma.mma_async.sync.aligned.m64n", columns,
                is_wide ? "k8" : "k16", ".f32.", type, '.', type, ' ', operands(0, sums), ", ",
                a.name, ", b, 1, 1, 1", is_wide ? "" : orders,
                "; }\"\n    : ", join(registers, ", "), "\n    : \"r\"(b.low), \"r\"(b.high), ",
                a.inputs, ");\n}\n");
}

}  // namespace

std::string product_in_shared_memory(DType dtype, int columns, bool a_is_transposed,
                                     bool b_is_transposed) {
  return product(dtype, columns,
                 {"auto a", concat("mov.b64 a, ", operands(columns / 2 + 2, 2), "; "), "a",
                  R"("r"(a.low), "r"(a.high))"},
                 concat(", ", int{a_is_transposed}, ", ", int{b_is_transposed}));
}

std::string product_from_registers(DType dtype, int columns) {
  return product(dtype, columns,
                 {"const unsigned (&a)[4]", "", operands(columns / 2 + 2, 4),
                  R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))"},
                 ", 0");
}

}  // namespace faltung::gpu
