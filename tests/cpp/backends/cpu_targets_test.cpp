// What must hold on each vector target that this processor has: the contract, and exact rounding.
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <bit>
#include <cmath>
#include <vector>

#include "backends/cpu/cpu.hpp"
#include "backends/cpu/simd/move.hpp"
#include "backends/cpu/simd/processor.hpp"
#include "harness/conformance.hpp"
#include "harness/environment.hpp"
#include "harness/norms.hpp"
#include "planner/offers/offers.hpp"
#include "problem/scalars.hpp"
#include "support/text.hpp"

namespace faltung::testing {
namespace {

#if HWY_ARCH_X86
constexpr std::array<int64_t, 4> kTargets{HWY_AVX3, HWY_AVX2, HWY_SSE4, HWY_BASELINE_SCALAR};
#else
constexpr std::array<int64_t, 1> kTargets{HWY_STATIC_TARGET};
#endif

class CpuTarget : public ::testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override {
    const int64_t target = GetParam();
    const std::string name = hwy::TargetName(target);
    if ((hwy::SupportedTargets() & target) == 0) GTEST_SKIP() << "this processor lacks " << name;
    hwy::SetSupportedTargetsForTest(target);
    if (cpu::current_processor().name != name) GTEST_SKIP() << name << " was not compiled";
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

TEST_P(CpuTarget, EveryKernelConforms) {
  for (const Solver& solver : cpu::solvers()) {
    if (solver.kind == Solver::Kind::vendor || solver.name == "cpu.reference") continue;
    EXPECT_GT(check_solver(solver, Device::cpu(), (samples() + 3) / 4, GetParam()), 0)
        << solver.name;
  }
}

TEST_P(CpuTarget, GroupsOfEveryWidthShareAVector) {
  const int lanes = cpu::current_processor().lanes(DType::f32);
  if (lanes == 1) GTEST_SKIP() << "this target has no vectors";
  const Planner planner(cpu::solvers());
  for (int width = 2; width <= lanes; width *= 2) {
    for (const char* pass : {"forward", "weight"}) {
      const Problem problem =
          parse_problem(concat(pass, " f32 g=9 c=", width, " k=", width,
                               " in=4x19 out=4x19 kernel=3 pad=1 x=last y=last"));
      const auto offers = planner.explain(problem, Device::cpu(), {.solvers = "cpu.depthwise*"});
      EXPECT_GT(check_candidates(problem, Device::cpu(), ranked(offers)), 0) << width;
    }
  }
}

TEST_P(CpuTarget, NormsConform) {
  std::mt19937_64 engine(GetParam());
  for (int i = 0; i < samples() / 2; ++i) {
    check_norm(random_norm(engine), Device::cpu(), static_cast<NormData>(i % 4), i);
  }
}

/// Blocks of `count` elements that go through each path of a move: whole vectors, single elements,
/// and a transposition. The tensor's side is always read or written in order.
std::vector<cpu::Block> blocks_of(int64_t count, bool loading) {
  constexpr int64_t kRows = 16;
  const int64_t columns = count / kRows;
  const cpu::Block turned =
      loading ? cpu::Block{.row = {columns, 1, kRows}, .column = {kRows, columns, 1}}
              : cpu::Block{.row = {kRows, 1, columns}, .column = {columns, kRows, 1}};
  return {{.column = {count, 1, 1}}, {.row = {count, 1, 1}}, turned};
}

template <class Visitor>
void each_element(const cpu::Block& block, Visitor visit) {
  for (int64_t i = 0; i < block.row.size; ++i) {
    for (int64_t j = 0; j < block.column.size; ++j) {
      visit(i * block.row.from + j * block.column.from, i * block.row.to + j * block.column.to);
    }
  }
}

bool same(float a, float b) {
  return std::isnan(a) ? std::isnan(b)
                       : std::bit_cast<std::uint32_t>(a) == std::bit_cast<std::uint32_t>(b);
}

template <class T>
std::vector<T> every_value() {
  std::vector<T> values(1 << 16);
  for (std::size_t bits = 0; bits < values.size(); ++bits) values[bits].bits = bits;
  return values;
}

/// Each value of T, the tie above it, the floats on both sides of that tie, and every bf16.
template <class T>
std::vector<float> hard_to_round() {
  std::vector<float> values;
  for (const T value : every_value<T>()) {
    T below = value;
    T above = value;
    --below.bits;
    ++above.bits;
    const auto exact = static_cast<double>(value);
    const double spacing = std::isinf(static_cast<double>(above))
                               ? exact - static_cast<double>(below)
                               : static_cast<double>(above) - exact;
    const auto tie = static_cast<float>(exact + spacing / 2);
    values.insert(values.end(), {static_cast<float>(value), tie, std::nextafter(tie, 0.0F),
                                 std::nextafter(tie, 2 * tie)});
  }
  for (const BFloat16 value : every_value<BFloat16>()) values.push_back(static_cast<float>(value));
  values.back() = std::bit_cast<float>(0x7f800001);  // A NaN with no bits that 16 could keep.
  return values;
}

template <class T>
void expect_exact_conversions(DType dtype) {
  const cpu::Moves moves = cpu::moves_for(dtype);
  int64_t wrong = 0;

  const std::vector<T> narrow = every_value<T>();
  for (const cpu::Block& block : blocks_of(std::ssize(narrow), true)) {
    std::vector<float> loaded(narrow.size());
    moves.load(narrow.data(), loaded.data(), block);
    each_element(block, [&](int64_t from, int64_t to) {
      wrong += same(static_cast<float>(narrow[from]), loaded[to]) ? 0 : 1;
    });
    EXPECT_EQ(wrong, 0) << "loading " << to_string(dtype);
  }

  const std::vector<float> wide = hard_to_round<T>();
  for (const cpu::Block& block : blocks_of(std::ssize(wide), false)) {
    std::vector<T> stored(wide.size());
    std::vector<T> added(wide.size(), T(1.0));
    moves.store(wide.data(), stored.data(), block);
    moves.add(wide.data(), added.data(), block);
    each_element(block, [&](int64_t from, int64_t to) {
      wrong += same(static_cast<float>(T(wide[from])), static_cast<float>(stored[to])) ? 0 : 1;
      wrong += same(static_cast<float>(T(wide[from] + 1)), static_cast<float>(added[to])) ? 0 : 1;
    });
    EXPECT_EQ(wrong, 0) << "storing " << to_string(dtype);
  }
}

TEST_P(CpuTarget, RoundsToNearestEvenAndKeepsInfAndNan) {
  expect_exact_conversions<BFloat16>(DType::bf16);
  expect_exact_conversions<Float16>(DType::f16);
}

INSTANTIATE_TEST_SUITE_P(Vectors, CpuTarget, ::testing::ValuesIn(kTargets),
                         [](const auto& test) { return hwy::TargetName(test.param); });

}  // namespace
}  // namespace faltung::testing
