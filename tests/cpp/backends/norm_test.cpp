// Each backend's norms against the definition, and the definition against what it must mean.
#include <gtest/gtest.h>

#include <cmath>
#include <map>

#include "backends/backend.hpp"
#include "harness/environment.hpp"
#include "harness/norms.hpp"
#include "planner/verify/norm_check.hpp"
#include "problem/norm_definition.hpp"

namespace faltung::testing {
namespace {

using enum NormOperand;

class Norms : public ::testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (const std::string why = unavailable(GetParam()); !why.empty()) GTEST_SKIP() << why;
  }
};

TEST_P(Norms, RandomOnesConform) {
  check_random_norms(GetParam(), 4 * samples(), setting("FALTUNG_TEST_SEED", 0));
}

TEST_P(Norms, LongSetsFarFromZeroKeepTheirMoments) {
  for (const Channels order : {Channels::first, Channels::last}) {
    for (const NormData data : {NormData::offset, NormData::outlier}) {
      check_norm({.order = order,
                  .batch = 2,
                  .channels = 3,
                  .positions = 300'001,
                  .statistics = Statistics::batch,
                  .operands = bit(x) | bit(y) | bit(mean) | bit(invstd)},
                 GetParam(), data, 1);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Conformance, Norms, ::testing::Values(Device::cpu(), Device::cuda()),
                         [](const auto& test) { return test.index == 0 ? "cpu" : "cuda"; });

TEST(NormDefinition, ItsBackwardPassIsTheDerivativeOfItsForwardPass) {
  using Values = std::map<NormOperand, std::vector<double>>;
  const auto run = [](const Norm& norm, Values values) {
    const auto read = [&](NormOperand operand, int64_t at) { return values[operand][at]; };
    const auto write = [&](NormOperand operand, int64_t at, double to) {
      values[operand][at] = to;
    };
    for (int64_t group = 0; group < 2; ++group) define_group(norm, group, {read, write, 0, 1e-2});
    return values;
  };
  std::mt19937_64 engine(1);
  for (int kind = 0; kind < 7; ++kind) {
    Norm forward{
        .batch = 2,
        .channels = 4,
        .positions = 3,
        .statistics = Statistics::sample,
        .group_size = 2,
        .activation = {static_cast<Activation::Kind>(kind), 0.2},
        .operands = bit(x) | bit(residual) | bit(weight) | bit(bias) | bit(mean) | bit(invstd)};
    Norm backward = forward;
    backward.backward = true;
    backward.operands |= bit(dy) | bit(dx) | bit(dresidual) | bit(dweight) | bit(dbias);
    forward.operands |= bit(y);
    Values values;
    for (const NormOperand operand : kNormOperands) {
      values[operand].resize(forward.elements_of(operand));
      for (double& value : values[operand]) value = std::normal_distribution(0.0, 3.0)(engine);
    }
    const Values gradients = run(backward, run(forward, values));
    for (const auto& [input, gradient] : {std::pair(x, dx), std::pair(residual, dresidual),
                                          std::pair(weight, dweight), std::pair(bias, dbias)}) {
      const auto loss = [&, input = input](double step) {
        Values moved = values;
        moved[input][1] += step;
        const std::vector<double> result = run(forward, moved)[y];
        return std::inner_product(result.begin(), result.end(), values[dy].begin(), 0.0);
      };
      EXPECT_NEAR(gradients.at(gradient)[1], (loss(1e-6) - loss(-1e-6)) / 2e-6, 1e-6) << kind;
    }
  }
}

TEST(NormCheck, PassesARightKernelAndFailsOneThatIgnoresTheWeight) {
  const Norm norm{.batch = 4,
                  .channels = 6,
                  .positions = 500,
                  .statistics = Statistics::batch,
                  .operands = bit(x) | bit(y) | bit(weight)};
  const NormCandidate candidate = backend_of(Device::cpu()).offer_norm(norm);
  const NormFunction right = candidate.build();
  const auto wrong = [&](NormOperands operands, std::byte* workspace, const Context& context) {
    operands[weight] = nullptr;
    right(operands, workspace, context);
  };
  EXPECT_TRUE(agrees_with_reference(norm, right, candidate.workspace_size, Device::cpu(), {}));
  EXPECT_FALSE(agrees_with_reference(norm, wrong, candidate.workspace_size, Device::cpu(), {}));
}

}  // namespace
}  // namespace faltung::testing
