// What cuBLASLt is told of a layer, multiplied out by BLAS's rules.
#include "backends/gpu/vendors/cublaslt/matrices.hpp"

#include <gtest/gtest.h>

#include <set>

#include "backends/cpu/reference.hpp"
#include "harness/problems.hpp"

namespace faltung::testing {
namespace {

using gpu::cublaslt::as_product;
using gpu::cublaslt::Matrix;
using gpu::cublaslt::Product;

void add_product(const Product& product, const Operands& operands) {
  for (int64_t n = 0; n < product.batch; ++n) {
    const auto at = [&](const Matrix& matrix, int64_t row, int64_t column) -> double& {
      if (matrix.transposed) std::swap(row, column);
      EXPECT_TRUE(row < matrix.rows && column < matrix.columns && matrix.rows <= matrix.pitch);
      auto* const first = static_cast<double*>(member(operands, matrix.operand));
      return first[n * matrix.step + column * matrix.pitch + row];
    };
    for (int64_t i = 0; i < product.result.rows * product.result.columns; ++i) {
      const auto [column, row] = std::div(i, product.result.rows);
      for (int64_t term = 0; term < product.terms(); ++term) {
        at(product.result, row, column) +=
            at(product.left, row, term) * at(product.right, term, column);
      }
    }
  }
}

TEST(Matrices, GiveTheLayersSums) {
  std::mt19937_64 engine(5);
  std::set<std::tuple<Pass, bool, bool>> forms;
  for (int draw = 0; draw < 1500; ++draw) {
    Problem problem = random_problem(engine);
    problem.bias = Bias::none;
    problem.accumulate = true;
    const std::optional<Product> product = is_empty(problem) ? std::nullopt : as_product(problem);
    if (!product) continue;
    forms.emplace(problem.pass, product->left.transposed, product->right.transposed);

    problem.dtype = DType::f64;
    const auto by_formula = [&](const Operands& operands) { cpu::reference(problem, operands); };
    EXPECT_TRUE(integers_after(problem, std::bind_front(add_product, *product)) ==
                integers_after(problem, by_formula))
        << to_string(problem);
  }
  EXPECT_GE(forms.size(), 7);
}

TEST(Matrices, TakePointwiseAndPatchLayersOnly) {
  const auto takes = [](const char* text) {
    return as_product(canonical(parse_problem(text))).has_value();
  };
  EXPECT_TRUE(takes("weight bf16 n=2 c=3 k=8 in=5x7 out=5x7 kernel=1 x=last y=last"));
  EXPECT_TRUE(takes("data bf16 n=2 c=3 k=8 in=5x7 out=5x7 kernel=1"));
  EXPECT_TRUE(takes("forward bf16 n=5 c=3 k=8 in=4x4 out=1x1 kernel=4x4"));
  EXPECT_FALSE(takes("weight bf16 n=2 c=3 k=8 in=5x7 out=5x7 kernel=1"));
  EXPECT_FALSE(takes("forward bf16 g=2 c=3 k=8 in=5 out=5 kernel=1"));
  EXPECT_FALSE(takes("forward bf16 c=3 k=8 in=5 out=3 kernel=3"));
}

}  // namespace
}  // namespace faltung::testing
