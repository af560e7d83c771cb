// The portable kernels' source, executed on the CPU: the conformance test at both wave widths.
#include <gmock/gmock.h>
#include <gtest/gtest-spi.h>

#include <algorithm>
#include <cstdlib>
#include <deque>

#include "backends/gpu/solvers.hpp"
#include "harness/backward.hpp"
#include "harness/bands.hpp"
#include "harness/conformance.hpp"
#include "harness/decoding.hpp"
#include "harness/environment.hpp"
#include "harness/guarded.hpp"
#include "harness/norms.hpp"
#include "harness/pinned_layers.hpp"
#include "planner/offers/offers.hpp"
#include "simulation.hpp"

namespace faltung::testing {
namespace {

constexpr std::array kDevices{Device::hip(0), Device::hip(1)};

class Kernels : public ::testing::Test {
 protected:
  static void SetUpTestSuite() {
    setenv("FALTUNG_AMD", "1", 1);
    setenv("FALTUNG_CACHE_DIR", "", 1);
    setenv("FALTUNG_TEST_GUARD", "0", 1);  // AddressSanitizer's red zones take their place.
    setenv("FALTUNG_TEST_THREADS", "1", 1);
    GTEST_FLAG_SET(death_test_style, "threadsafe");
  }
  void TearDown() override { EXPECT_THAT(simulation::take_breaches(), ::testing::IsEmpty()); }

  /// Each kernel takes a second to compile, so there are few problems unless more are asked for.
  static int count() { return setting("FALTUNG_TEST_SAMPLES", 5); }
  static int seed() { return setting("FALTUNG_TEST_SEED", 2); }

  /// The cheapest candidate among own kernels and the adapters around them, of those whose recipe
  /// starts so.
  static void check(const std::string& text, const char* solvers, Device device,
                    std::string_view start = {}) {
    const Problem problem = parse_problem(text);
    auto candidates = ranked(Planner().explain(problem, device, {.solvers = solvers}));
    std::erase_if(candidates,
                  [&](const Candidate& each) { return !each.recipe.starts_with(start); });
    ASSERT_FALSE(candidates.empty()) << text;
    EXPECT_EQ(check_candidates(problem, device, std::span(candidates).first(1)), 1) << text;
  }
};

std::vector<std::string> portable_solvers() {
  std::vector<std::string> names;
  for (const Solver& solver : gpu::own_solvers(Device::Kind::hip)) {
    if (solver.offer.target<gpu::Programs>()->portable) names.push_back(solver.name);
  }
  return names;
}

// NOLINTNEXTLINE(misc-multiple-inheritance): GoogleTest adds parameters to a fixture so.
class Solvers : public Kernels, public ::testing::WithParamInterface<std::string> {};

TEST_P(Solvers, ConformOnRandomProblems) {
  const std::vector<Solver> all = default_solvers();
  const Solver& solver = *std::ranges::find(all, GetParam(), &Solver::name);
  for (const Device device : kDevices)
    EXPECT_GT(check_solver(solver, device, count(), seed(), kSmallSize), 0);
}

INSTANTIATE_TEST_SUITE_P(Kernels, Solvers, ::testing::ValuesIn(portable_solvers()),
                         [](const auto& test) { return test.param.substr(sizeof("hip")); });

TEST_F(Kernels, CopiesAndGathersConform) {
  for (const Device device : kDevices) {
    for (const char* text : {
             "data f16 n=2 c=3 k=2 in=9x5 out=9x5 kernel=3 pad=1 padding_mode=reflect accumulate",
             "forward f16 c=3 k=2 in=9x5 out=5x5 kernel=3 stride=2x1 pad=2x1 segments=4 "
             "history=last next_history=first@1",
             "data f16 c=3 k=2 in=9x5 out=5x5 kernel=3 stride=2x1 pad=2x1 segments=4 history=last",
             "weight f16 g=3 c=2 k=3 in=12 out=12 kernel=4 pad=3 segments=5 history=last",
             "weight f16 g=4 k=2 in=7x3 out=7x3 kernel=3 pad=2x1 segments=4 accumulate "
             "padding_mode=zeros,reflect",
         }) {
      check(text, "hip.direct", device);
    }
  }
}

TEST_F(Kernels, NormsConform) {
  for (const Device device : kDevices) check_random_norms(device, count(), seed());
}

TEST_F(Kernels, ADepthwiseKernelKeepsItsMoments) {
  for (const char* text : {"bf16 n=3 g=40 in=13x11 out=13x11 kernel=3 pad=1 bias=y",
                           "f32 n=2 g=3 k=2 in=301 out=150 kernel=3 stride=2 activation=relu"}) {
    check(concat("forward ", text, " x=last y=last moments"), "hip.depthwise_pixels", kDevices[0]);
  }
}

TEST_F(Kernels, ADepthwiseKernelTakesItsPrologue) {
  for (const char* text : {
           "forward bf16 g=24 out=13x11 prologue=relu6 affine moments=sample",
           "weight f16 g=3 k=2 out=7x6 stride=2 prologue=silu affine=sample padding_mode=reflect",
           "data bf16 g=24 out=7x6 stride=2 prologue=relu affine=sample primal=last",
       }) {
    check(concat(text, " n=3 in=13x11 kernel=3 pad=1 x=last y=last"), "hip.depthwise_pixels",
          kDevices[0], "hip.depthwise_pixels[");
  }
}

TEST_F(Kernels, DepthwiseKernelsTakeBorders) {
  const char* const channels_last =
      "data f16 n=2 g=8 in=12x16 out=6x8 kernel=5 stride=2 pad=2 x=last y=last "
      "padding_mode=reflect,circular";
  for (const char* text : {
           "forward bf16 n=2 g=3 in=12x16 out=12x16 kernel=5 pad=2 padding_mode=circular,reflect",
           "forward f32 g=2 in=171x64 out=86x32 kernel=3 stride=2 pad=1 padding_mode=reflect",
           "data f32 g=2 in=168x64 out=168x64 kernel=5x3 pad=2x1 padding_mode=reflect,replicate",
           channels_last,
           "weight f32 n=2 g=4 in=150 out=150 kernel=131 pad=65 padding_mode=circular",
       }) {
    check(text, "hip.depthwise*", kDevices[0], "hip.depthwise");
  }
}

/// These kernels are NVIDIA's alone. The second GPU has its warps, and warp_on_host.hpp the rest.
// NOLINTNEXTLINE(misc-multiple-inheritance)
class Bands : public Kernels, public ::testing::WithParamInterface<int> {};

TEST_P(Bands, Conform) {
  const auto [problem, program] = band_cases().at(GetParam());
  check_program(problem, program, kDevices[1]);
}

INSTANTIATE_TEST_SUITE_P(Kernels, Bands, ::testing::Range(0, kBandCases));

TEST_F(Kernels, BandsConformOnRandomProblems) {
  for (const auto& [problem, program] : random_band_cases(count(), seed(), 80))
    check_program(problem, program, kDevices[1]);
}

TEST_F(Kernels, BandsKeepTheAccuracyOfF32) { check_split_f32(kDevices[1]); }

TEST_F(Kernels, DepthwiseKernelsTakeBothGradients) {
  for (const char* text : kBackwardLayers)
    check(text, "hip.depthwise*", kDevices[0], "hip.depthwise");
}

TEST_F(Kernels, ACallTakesOneKernelForBothGradientsIfThatWins) { check_backward_call(kDevices[0]); }

TEST_F(Kernels, WalksConform) { check_walks(kDevices[0], setting("FALTUNG_TEST_SAMPLES", 1)); }

TEST_F(Kernels, ThinLayersConform) {
  check_thin_layers(kDevices[0], setting("FALTUNG_TEST_SAMPLES", 1));
}

TEST_F(Kernels, ANormMayEndInsideAPack) {
  using enum NormOperand;
  for (const Channels order : {Channels::first, Channels::last}) {
    Norm norm{.dtype = DType::bf16,
              .order = order,
              .batch = 3,
              .channels = 6,
              .positions = 1001,
              .statistics = Statistics::batch,
              .operands = bit(x) | bit(y) | bit(mean) | bit(invstd)};
    check_norm(norm, kDevices[0], NormData::offset, 1);
    norm.backward = true;
    norm.operands ^= bit(y) | bit(dy) | bit(dx) | bit(dweight);
    check_norm(norm, kDevices[0], NormData::offset, 1);
  }
}

TEST_F(Kernels, DecodingConforms) {
  for (const Device device : kDevices) check_decoding(device);
}

constexpr const char* kFilter =
    "backward f32 g=8 in=601 out=601 kernel=4 pad=3 activation=silu segments=3 history=first "
    "dx=first dw=first dhistory=first";

TEST_F(Kernels, AShortChannelsLastFilterIsWalked) {
  check(
      "backward bf16 g=4 in=301 out=301 kernel=4 pad=3 x=last y=last dx=last dw=first db=first "
      "bias=y activation=silu segments=9 history=last",
      "hip.causal", kDevices[0]);
}

TEST_F(Kernels, BadOffsetsReachNoMemoryOutside) {
  const Problem problem = parse_problem(kFilter);
  for (const char* solvers : {"hip.causal", "hip.direct"}) {
    const auto plan =
        Planner().plan(problem, kDevices[0], {.search = Search::estimate, .solvers = solvers});
    std::deque<Guarded> tensors;
    Operands operands;
    for (const Operand operand : kOperands) {
      Guarded& tensor =
          tensors.emplace_back(view(problem, operand), dtype_of(problem, operand), 16, kDevices[0]);
      tensor.write({});
      member(operands, operand) = tensor.data();
    }
    const Buffer workspace(plan->workspace_size(), kDevices[0], {});
    for (const std::vector<double>& offsets :
         {std::vector<double>{5, -7, 0x7fffffff, 3}, {0, 590, 2, 601}, {9, 602, -0x1p31, 9999}}) {
      tensors[static_cast<std::size_t>(Operand::segments)].write(offsets);
      EXPECT_NO_THROW(plan->run(operands, workspace.bytes()));
    }
  }
}

TEST_F(Kernels, ARemovedBarrierFails) {
  const auto broken = [] {
    simulation::edit_kernels("fill_ring(t);\n      __syncthreads();", "fill_ring(t);");
    ::testing::TestPartResultArray failures;
    {
      const ::testing::ScopedFakeTestPartResultReporter reporter(&failures);
      check(kFilter, "hip.causal", kDevices[0]);
    }
    std::cerr << (failures.size() > 0 ? failures.GetTestPartResult(0).message() : "");
    std::exit(0);
  };
  EXPECT_EXIT(broken(), ::testing::ExitedWithCode(0), "on integers, d.*element");
}

TEST_F(Kernels, AnAccessOutOfBoundsFails) {
  const auto broken = [](const char* from, const char* to) {
    simulation::edit_kernels(from, to);
    check(kFilter, "hip.causal", kDevices[1]);
  };
  EXPECT_DEATH(broken("t + kRun + after <= segment_.end", "t + kRun <= segment_.end + kRun"),
               "heap-buffer-overflow");
  EXPECT_DEATH(broken("run % kConfig.slots()", "run"), "use-after-poison");
}

}  // namespace
}  // namespace faltung::testing
