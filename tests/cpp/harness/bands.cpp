#include "harness/bands.hpp"

#include <gtest/gtest.h>

#include <array>
#include <deque>
#include <limits>

#include "backends/gpu/execute.hpp"
#include "harness/conformance.hpp"
#include "harness/covering_list.hpp"
#include "harness/environment.hpp"
#include "harness/guarded.hpp"
#include "harness/problems.hpp"

namespace faltung::testing {
namespace {

gpu::Hardware tiny_gpu(int capability) {
  return {.capability = capability,
          .multiprocessors = 1,
          .shared_bytes = (capability == 90 ? 227 : 64) << 10};
}

/// A problem, and what its recipe must have.
constexpr std::array<std::array<const char*, 2>, kBandCases> kCases{{
    // Lines span these planes, so pairs that meet only padding are left out.
    {"forward bf16 n=19 g=3 in=14x14 out=14x14 kernel=27 pad=13 bias=y", "line=7x2,stages=2"},
    {"data f32 n=9 g=4 in=10x13 out=10x13 kernel=13 pad=6 x=last y=last", "line=5x2"},
    {"weight f16 n=19 g=2 in=14x14 out=14x14 kernel=23 pad=11 bias=y", "line=7x2,taps=1x4"},
    {"weight f32 n=9 g=2 in=6x15 out=6x15 kernel=9 pad=4 bias=y", "line=3x2,stages=2"},
    // These boxes have halos, and start off the chunks.
    {"forward f16 n=2 g=10 in=37x42 out=37x42 kernel=7 pad=3 x=last y=last accumulate", "line=3x3"},
    {"data bf16 n=3 g=2 in=24x40 out=24x40 kernel=5 dilation=2x1 pad=4x2 activation=relu",
     "lead=4,line=3x5"},
    {"weight bf16 n=2 g=8 in=7x12x18 out=7x12x18 kernel=5x3x3 pad=2x1x1 y=last", "taps=3x2"},
    {"forward bf16 g=2 in=9x10x16 out=7x10x16 kernel=3x4x3 pad=0x2x1", "stages=1"},
    // Tall filters loop.
    {"forward f32 g=2 in=40x40 out=10x10 kernel=31", "line=1x2"},
    // Filters of one row are halved.
    {"data f16 n=3 g=2 in=700 out=700 kernel=33 pad=32 bias=x", "stages=2"},
    {"weight f32 n=2 g=3 in=601 out=601 kernel=64 pad=31 x=last y=last", "stages=2"},
    // Tall filters are turned on their side, and their boxes transposed.
    {"data bf16 n=3 g=2 in=21x24 out=21x24 kernel=19x3 pad=9x1 accumulate", "stages=2,turned=1"},
    {"weight f32 n=2 g=3 in=30x20 out=30x20 kernel=17x5 pad=8x2 y=last", "stages=1,turned=1"},
    // An axis of one element has no stride to go by.
    {"data bf16 n=4 g=2 in=120 out=1 kernel=120", "stages=1"},
    // Borders are made from runs, or read where they lie.
    {"forward bf16 n=2 g=2 in=12x16 out=12x16 kernel=5 pad=2 padding_mode=circular,reflect",
     "lead=8"},
    {"weight f16 n=2 g=2 in=12x16 out=12x16 kernel=7 pad=3 padding_mode=reflect,replicate",
     "lead=4"},
    {"data f32 g=4 in=12x9 out=12x9 kernel=7 pad=3 x=last y=last padding_mode=circular",
     "stages=1"},
}};

constexpr std::array<std::array<const char*, 2>, 10> kCasesForTma{{
    {"forward bf16 n=19 g=24 in=14x14 out=14x14 kernel=13 pad=6 bias=y",
     "line=4x2,warps=16x1x1,stages=1"},
    {"data f16 n=21 g=16 in=7x7 out=7x7 kernel=7 pad=3 activation=relu",
     "box=4x8x8,warps=8x1x1,stages=2"},
    {"forward f16 n=2 g=16 in=37x42 out=37x42 kernel=7 pad=3", "line=3x3,warps=16x1x1,stages=2"},
    {"data bf16 n=3 g=8 in=25x19 out=25x19 kernel=5 dilation=2x1 pad=4x2 bias=x",
     "line=1x3,stages=2"},
    {"forward bf16 g=16 in=9x10x16 out=7x10x16 kernel=3x4x3 pad=0x2x1", "warps=16x1x1,stages=2"},
    {"forward bf16 n=2 g=8 in=9x30 out=9x30 kernel=1x21 pad=0x10", "stages=1"},
    {"weight f16 n=19 g=24 in=14x14 out=14x14 kernel=7 pad=3 bias=y",
     "box=4x16x16,warps=16x1x1,stages=2"},
    {"weight bf16 n=3 g=8 in=21x37 out=21x37 kernel=11 pad=5 accumulate", "warps=8x2x1,stages=1"},
    {"weight bf16 n=2 g=16 in=7x12x18 out=7x12x18 kernel=5x3x3 pad=2x1x1", "warps=16x1x1,stages=2"},
    {"weight f16 n=2 g=8 in=9x30 out=9x30 kernel=1x21 pad=0x10", "stages=2"},
}};

BandCase case_of(const std::string& text, const std::string& options, int capability) {
  const Problem problem = canonical(parse_problem(text));
  const auto programs = programs_of(solver_named("cuda.depthwise_bands"), problem,
                                    tiny_gpu(capability), gpu::Recipe(options).without("splits"));
  if (programs.empty()) throw Error(concat("nothing has ", options, " for ", text));
  return {problem, programs.front()};
}

}  // namespace

std::vector<BandCase> band_cases() {
  std::vector<BandCase> cases;
  cases.reserve(std::size(kCases));
  for (const auto& [text, options] : kCases) cases.push_back(case_of(text, options, 80));
  return cases;
}

std::vector<BandCase> band_cases_for_tma() {
  std::vector<BandCase> cases;
  cases.reserve(std::size(kCasesForTma));
  for (const auto& [text, options] : kCasesForTma)
    cases.push_back(case_of(concat(text, " x=last y=last"), concat(options, ",tma=1"), 90));
  return cases;
}

std::vector<BandCase> random_band_cases(int count, int seed, int capability) {
  const Solver solver = solver_named("cuda.depthwise_bands");
  std::mt19937_64 engine(seed);
  std::vector<BandCase> cases;
  while (std::ssize(cases) < count) {
    Problem problem = random_problem(engine);
    if (engine() % 4 == 0) problem = with_padding_modes(problem, engine);
    if (engine() % 4 == 0) problem = with_epilogue(problem, solver, engine);
    if (is_empty(problem) || multiply_adds(problem) > 3 * kSmallSize) continue;
    const auto programs = programs_of(solver, problem, tiny_gpu(capability), gpu::Recipe("", true));
    if (!programs.empty()) cases.emplace_back(problem, programs[engine() % programs.size()]);
  }
  return cases;
}

void check_program(const Problem& problem, const gpu::Program& program, Device device) {
  Candidate candidate{.recipe = program.options, .traits = {.tf32 = program.tf32}};
  candidate.build = [&] { return gpu::executable(gpu::Gpu::at(device), program); };
  EXPECT_EQ(check_candidates(problem, device, std::span(&candidate, 1)), 1);
}

void check_split_f32(Device device) {
  constexpr int kTaps = 31 * 31;
  const Problem problem = canonical(parse_problem("forward f32 in=31x31 out=1x1 kernel=31"));
  const Executable kernel = gpu::executable(
      gpu::Gpu::at(device),
      programs_of(solver_named("cuda.depthwise_bands"), problem, tiny_gpu(80)).at(0));
  const auto sum_of = [&](const std::vector<double>& x, const std::vector<double>& w) {
    std::deque<Guarded> tensors;
    Operands operands;
    for (const Operand operand : kFactors) {
      Guarded& tensor = tensors.emplace_back(view(problem, operand), DType::f32, 16, device);
      tensor.write(operand == Operand::x ? x : operand == Operand::w ? w : std::vector<double>());
      member(operands, operand) = tensor.data();
    }
    kernel.run(operands, nullptr, {});
    return tensors.back().read().at(0);
  };
  const auto all = [](double value) { return std::vector<double>(kTaps, value); };
  const auto one_among = [&](double one, double others) {
    std::vector<double> values = all(others);
    values[40] = one;
    return values;
  };

  // Equal terms all round the same way.
  const double exact = double{1.1F} * 0.7F * kTaps;
  EXPECT_NEAR(sum_of(all(1.1F), all(0.7F)), exact, 2e-6 * exact);
  constexpr double kLargest = std::numeric_limits<float>::max();
  EXPECT_NEAR(sum_of(one_among(kLargest, 0), all(0.25)), kLargest / 4, 1e-6 * kLargest / 4);
  EXPECT_EQ(sum_of(all(1.1F), one_among(-HUGE_VAL, 1)), -HUGE_VAL);
}

}  // namespace faltung::testing
