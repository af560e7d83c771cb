// Few random problems have groups that cuda.grouped_pixels takes, or are large enough for several
// boxes. These do, on a GPU with so few multiprocessors that each block goes round its stages.
#include <gmock/gmock.h>

#include <climits>
#include <random>

#include "backends/gpu/solvers.hpp"
#include "harness/chosen_programs.hpp"
#include "harness/environment.hpp"
#include "harness/problems.hpp"

namespace faltung::testing {
namespace {

using ::testing::HasSubstr;

constexpr gpu::Hardware kSmallAmpere{
    .capability = 86, .multiprocessors = 3, .shared_bytes = 99 << 10};
constexpr gpu::Hardware kSmallHopper{.multiprocessors = 3};

Problem channels_last(const std::string& text) {
  return canonical(parse_problem(text + " x=last y=last"));
}

std::vector<Problem> layers() {
  std::vector<Problem> problems;
  for (const char* text :
       {"forward bf16 n=5 g=5 c=16 k=16 in=14x14 out=14x14 kernel=3 pad=1 bias=y w=last",
        "forward f16 n=3 g=11 c=4 k=4 in=19x37 out=17x35 kernel=3 bias=y activation=relu",
        "data f16 n=3 g=2 c=24 k=24 in=13x28 out=13x28 kernel=3 pad=1 w=last",
        "data bf16 n=2 g=3 c=8 k=16 in=21x20 out=20x22 kernel=2x3 pad=0x2 bias=x",
        "weight bf16 n=5 g=2 c=24 k=24 in=9x28 out=9x28 kernel=3 pad=1 bias=y",
        "weight f16 n=3 g=13 c=2 k=2 in=17x23 out=17x23 kernel=3 pad=1 accumulate w=last",
        "backward bf16 n=3 g=5 c=8 k=8 in=18x21 out=18x21 kernel=3 pad=1 dx=last dw=last db=first",
        "backward f16 n=2 g=2 c=16 k=8 in=15x34 out=13x32 kernel=3 dx=last dw=first db=first",
        // The last positions of x meet no weight.
        "data f16 n=2 g=2 c=8 k=16 in=9x21 out=7x18 kernel=1",
        // Strides and dilations.
        "forward f16 n=3 g=3 c=8 k=8 in=40x36 out=20x18 kernel=3 stride=2 pad=1",
        "weight f16 n=3 g=2 c=16 k=8 in=26x32 out=11x14 kernel=3 stride=2 dilation=2",
        "data bf16 n=2 g=4 c=4 k=4 in=700 out=700 kernel=5 pad=6 dilation=3",
        // Depthwise volumes. In most, the last octet is not whole.
        "forward bf16 n=2 g=22 in=7x11x13 out=7x11x13 kernel=3 pad=1 bias=y",
        "data f16 n=1 g=12 in=13x9x10 out=11x9x10 kernel=3 pad=0x1x1",
        "weight bf16 n=2 g=20 in=6x13x17 out=6x7x9 kernel=3 stride=1x2x2 pad=1 bias=y",
        "backward f16 n=1 g=14 in=11x9x12 out=11x9x12 kernel=3 pad=1 dx=last dw=first db=first",
        "forward f16 n=2 g=16 in=9x7x12 out=9x7x12 kernel=5x3x3 pad=2x1x1 bias=y",
        "backward bf16 n=2 g=24 in=9x10x9 out=9x10x9 kernel=3 pad=1 dx=last dw=first db=first",
        // Pointwise layers.
        "forward bf16 n=3 g=2 c=40 k=24 in=15x15 out=15x15 kernel=1 bias=y",
        "backward bf16 n=3 c=16 k=96 in=13x17 out=13x17 kernel=1 dx=last dw=first db=first",
        "backward bf16 n=2 c=16 k=256 in=9x13 out=9x13 kernel=1 dx=last dw=first",
        "backward f16 n=2 c=72 k=24 in=9x31 out=9x31 kernel=1 dx=last dw=first"}) {
    problems.push_back(channels_last(text));
  }
  return problems;
}

/// Random ones of that kind, with padding on either side or none.
std::vector<Problem> drawn_layers() {
  std::mt19937 engine(setting("FALTUNG_TEST_SEED", 1));
  const auto pick = [&](int least, int most) {
    return std::uniform_int_distribution(least, most)(engine);
  };
  std::vector<Problem> problems;
  while (std::ssize(problems) < samples()) {
    Problem problem = parse_problem("forward bf16 in=1 out=1 kernel=1");
    problem.pass = static_cast<Pass>(pick(0, 2));
    problem.dtype = pick(0, 1) == 0 ? DType::bf16 : DType::f16;
    problem.batch = pick(1, 4);
    problem.groups = pick(1, 14);
    problem.in_channels = problem.out_channels = 1 << pick(0, 2);
    if (pick(0, 1) == 0)
      problem.in_channels = 8L * pick(1, 3), problem.out_channels = 8L * pick(1, 3);
    for (int a = pick(kDepth, kWidth); a <= kWidth; ++a) {
      Axis& axis = problem.axes.at(a);
      axis = {.out = pick(1, 6 << a),
              .kernel = pick(1, 4),
              .stride = 1 + pick(0, 5) / 5,
              .dilation = 1 + pick(0, 5) / 5,
              .pad = pick(0, 2)};
      axis.in =
          std::max<int64_t>((axis.out - 1) * axis.stride + span(axis) - axis.pad - pick(-1, 2), 1);
    }
    if (pick(0, 1) == 0) problem.bias = problem.pass == Pass::data ? Bias::x : Bias::y;
    problem.bias_stride = 1;
    for (const Operand operand : kSpatialOperands) {
      const bool is_last = operand != Operand::w || pick(0, 1) == 0;
      set_layout(problem, operand,
                 dense_layout(problem, operand, is_last ? Channels::last : Channels::first));
    }
    problem = canonical(problem);
    if (pick(0, 1) == 0)
      problem = with_both_gradients(problem, solver_named("cuda.grouped_pixels"));
    const auto is_taken = [&](const gpu::Hardware& hardware) {
      return !gpu::offer_grouped_pixels(problem, hardware, gpu::Recipe()).programs.empty();
    };
    if (multiply_adds(problem) < 2e7 && is_taken(kSmallAmpere) && is_taken(kSmallHopper))
      problems.push_back(problem);
  }
  return problems;
}

std::vector<gpu::Program> ampere_programs(const Problem& problem) {
  return sample_programs("cuda.grouped_pixels", problem, kSmallAmpere, 4);
}

std::vector<gpu::Program> hopper_programs(const Problem& problem) {
  return sample_programs("cuda.grouped_pixels", problem, kSmallHopper, 4);
}

TEST(GroupedPixels, TheseLayersReachEveryPartOfItsKernel) {
  std::string sources;
  for (const Problem& problem : layers()) {
    sources += chosen_sources(problem, ampere_programs, kSmallAmpere) +
               chosen_sources(problem, hopper_programs, kSmallHopper);
  }
  for (const char* part : {".vector = 2", ".vector = 4", ".vector = 8", ".product_parts = 3",
                           ".gradient_parts = 2", ".stages = 2", ".stages = 4", ".tma = true"}) {
    EXPECT_TRUE(sources.find(part) != std::string::npos) << part;
  }
}

TEST(GroupedPixels, ProgramsConformOnAGpu) {
  check_chosen_programs(layers(), ampere_programs, 80, INT_MAX);
}

TEST(GroupedPixels, ProgramsWithTheTmaConformOnAGpu) {
  check_chosen_programs(layers(), hopper_programs, 90, 90);
}

TEST(GroupedPixels, RandomLayersConformOnAGpu) {
  const std::vector<Problem> problems = drawn_layers();
  check_chosen_programs(problems, ampere_programs, 80, INT_MAX);
  check_chosen_programs(problems, hopper_programs, 90, 90);
}

TEST(GroupedPixels, SaysWhyItDeclines) {
  const auto refusal = [](const std::string& text) {
    const Problem problem = channels_last(text + " in=8x8 kernel=3 pad=1");
    return gpu::offer_grouped_pixels(problem, kSmallAmpere, gpu::Recipe()).refusal;
  };
  EXPECT_THAT(refusal("forward f16 g=2 c=12 k=12 out=8x8"), HasSubstr("in eights"));
  EXPECT_THAT(refusal("forward f16 g=2 c=64 k=64 out=8x8"), HasSubstr("do not fit"));
  EXPECT_THAT(refusal("data f16 g=2 c=8 k=8 out=4x4 stride=2"), HasSubstr("input gradient"));
  EXPECT_THAT(refusal("data f16 g=2 c=8 k=8 out=8x8 accumulate"), HasSubstr("only in the weight"));
}

}  // namespace
}  // namespace faltung::testing
