// Few random problems are wide or long enough for cuda.wgmma's rings and teams. These are,
// on a GPU with so few multiprocessors that each block has many jobs.
#include <gmock/gmock.h>

#include <array>

#include "backends/gpu/solvers.hpp"
#include "harness/chosen_programs.hpp"
#include "harness/covering_list.hpp"
#include "harness/environment.hpp"

namespace faltung::testing {
namespace {

using ::testing::HasSubstr;

constexpr gpu::Hardware kSmallHopper{.capability = 90, .multiprocessors = 2};

std::vector<Problem> layers() {
  const std::string last = " x=last w=last y=last";
  std::vector<Problem> problems;
  for (
      const std::string& text : std::initializer_list<std::string>{
          // The TMA copies these boxes as they lie.
          "forward bf16 n=3 c=40 k=24 in=21x24 out=21x24 kernel=3 pad=1 bias=y" + last,
          "forward f16 n=2 c=136 k=200 in=301 out=301 kernel=1 residual=last activation=relu" +
              last,
          "forward bf16 n=5 c=72 k=16 in=7x9x11 out=4x5x6 kernel=3 stride=2 pad=1 x=last y=last",
          "data bf16 n=2 c=72 k=16 in=23x18 out=23x18 kernel=3 pad=1 accumulate" + last,
          "data f16 n=7 c=24 k=40 in=19x22 out=10x11 kernel=3 stride=2 pad=1 bias=x" + last,
          "data bf16 n=3 c=16 k=24 in=50x41 out=17x14 kernel=1x4 stride=3 pad=0x2 x=last y=last",
          "weight bf16 n=3 c=40 k=24 in=21x23 out=21x23 kernel=3 pad=1 bias=y" + last,
          "weight f16 n=2 c=136 k=200 in=603 out=301 kernel=1 stride=2 accumulate" + last,
          // A row is longer than the TMA's box at this stride.
          "forward bf16 n=5 c=24 k=40 in=560 out=70 kernel=16 stride=8 pad=4" + last,
          "data f16 n=5 c=40 k=24 in=560 out=70 kernel=16 stride=8 pad=4 bias=x" + last,
          "weight bf16 n=5 c=24 k=40 in=560 out=70 kernel=16 stride=8 pad=4" + last,
          // The TMA has no such steps, so a box has one row of these patches.
          "forward bf16 n=23 c=3 k=72 in=48x80 out=3x5 kernel=16 stride=16 bias=y" + last,
          "weight f16 n=9 c=16 k=24 in=25x21 out=3x7 kernel=3 stride=11x3" + last,
          // Their moments leave out the cells beyond each end.
          "forward bf16 n=7 c=24 k=200 in=13x11 out=13x11 kernel=3 pad=1 bias=y moments" + last,
          "forward f16 n=3 c=72 k=136 in=701 out=701 kernel=1 residual=last moments" + last,
          "forward bf16 n=5 c=16 k=40 in=7x9x11 out=4x5x6 kernel=3 stride=2 pad=1 moments" + last,
          "forward f16 n=3 c=24 k=72 in=19x17 out=19x17 kernel=1 moments=sample" + last,
          // Warps amend these boxes.
          "forward bf16 n=5 c=72 k=24 in=13x11 out=13x11 kernel=1 prologue=relu6 affine" + last,
          "forward f16 n=3 c=136 k=40 in=12x16 out=12x16 kernel=3 pad=1 prologue=silu "
          "affine=sample moments=sample" +
              last,
          "forward bf16 n=3 c=24 k=32 in=20x17 out=20x17 kernel=3 pad=1 padding_mode=reflect" +
              last,
          "forward f16 n=5 c=16 k=24 in=9x8x11 out=5x4x6 kernel=3 stride=2 pad=1 prologue=relu "
          "affine padding_mode=replicate,zeros,circular" +
              last,
          "data bf16 n=3 c=24 k=40 in=18x22 out=9x11 kernel=3 stride=2 pad=1 "
          "padding_mode=circular" +
              last,
          "weight f16 c=24 k=16 in=38x17 out=38x17 kernel=3x5 pad=1x2 padding_mode=circular" + last,
          "weight bf16 n=3 c=72 k=24 in=21x23 out=21x23 kernel=3 pad=1 prologue=relu affine=sample "
          "bias=y" +
              last,
          "weight f16 n=2 c=136 k=16 in=603 out=302 kernel=3 stride=2 pad=1 prologue=gelu affine "
          "padding_mode=reflect" +
              last,
          // And these results go back through a prologue.
          "data bf16 n=5 c=200 k=24 in=13x11 out=13x11 kernel=1 prologue=relu6 affine primal=last" +
              last,
          "data f16 n=3 c=40 k=24 in=19x21 out=10x11 kernel=3 stride=2 pad=1 prologue=silu "
          "affine=sample primal=last" +
              last,
          "data bf16 n=3 c=72 k=16 in=23x18 out=23x18 kernel=3 pad=1 prologue=relu affine "
          "primal=last" +
              last}) {
    problems.push_back(canonical(parse_problem(text)));
  }
  return problems;
}

std::vector<Problem> grouped_layers() {
  const std::string last = " x=last w=last y=last";
  std::vector<Problem> problems;
  for (const std::string& text : std::initializer_list<std::string>{
           // Bundles that fill a matrix, of which the last is cut short.
           "forward bf16 n=3 g=20 c=4 k=4 in=13x16 out=13x16 kernel=3 pad=1 bias=y" + last,
           "data f16 n=2 g=10 c=8 k=8 in=19x22 out=10x11 kernel=3 stride=2 pad=1 bias=x" + last,
           "weight bf16 n=3 g=5 c=16 k=16 in=14x14 out=14x14 kernel=3 pad=1 bias=y" + last,
           "weight f16 n=2 g=10 c=4 k=8 in=17x19 out=9x10 kernel=3 stride=2 pad=1 accumulate" +
               last,
           // Bundles that end within a matrix, or within a step.
           "forward f16 n=2 g=5 c=24 k=24 in=9x14 out=9x14 kernel=3 pad=1 residual=last "
           "activation=relu" +
               last,
           "data bf16 n=2 g=6 c=12 k=12 in=11x8 out=11x8 kernel=3 pad=1" + last,
           "forward bf16 n=2 g=4 c=36 k=36 in=7x9 out=7x9 kernel=3 pad=1 padding_mode=reflect" +
               last,
           "weight bf16 n=2 g=3 c=24 k=24 in=11x16 out=11x16 kernel=3 pad=1 bias=y" + last,
           // Wide groups, whose weights may be read in place.
           "forward bf16 n=2 g=2 c=72 k=136 in=301 out=301 kernel=1 bias=y" + last,
           "data f16 n=2 g=3 c=48 k=48 in=99 out=100 kernel=8 pad=4" + last,
           "data bf16 n=2 g=2 c=72 k=96 in=150 out=150 kernel=3 pad=1" + last,
           "weight f16 n=2 g=2 c=48 k=72 in=99 out=100 kernel=16 pad=8 bias=y" + last}) {
    problems.push_back(canonical(parse_problem(text)));
  }
  return problems;
}

/// The model's favourite, some of the others that an exhaustive search would get, and two with
/// the boxes of other sizes.
std::vector<gpu::Program> programs_for(const Problem& problem) {
  std::vector<gpu::Program> programs = sample_programs("cuda.wgmma", problem, kSmallHopper, 5);
  if (programs.empty()) return programs;
  constexpr std::array<std::array<const char*, 2>, 3> kBoxes{
      {{"3x24", "1x120"}, {"3x5x8", "1x25x8"}, {"2x2x3x8", "1x8x1x16"}}};
  for (const char* box : kBoxes.at(spatial_rank(problem) - 1)) {
    const std::vector<gpu::Program> borrowed =
        programs_of(solver_named("cuda.wgmma"), problem, kSmallHopper,
                    gpu::Recipe(concat("box=", box)).without("splits"));
    if (!borrowed.empty()) programs.push_back(borrowed.front());
  }
  return programs;
}

/// The source text of the layers' kernels: for the forward and data passes, and for the weight
/// pass.
std::pair<std::string, std::string> sources_of(const std::vector<Problem>& problems) {
  std::string forward;
  std::string weight;
  for (const Problem& problem : problems) {
    (problem.pass == Pass::weight ? weight : forward) +=
        chosen_sources(problem, programs_for, kSmallHopper);
  }
  return {forward, weight};
}

TEST(Wgmma, TheseLayersReachEveryPartOfItsKernels) {
  const auto [forward, weight] = sources_of(layers());
  for (const char* part : {".amended = true", ".line_bytes = 64", ".matrices = 2"}) {
    EXPECT_TRUE(forward.find(part) != std::string::npos) << part;
    EXPECT_TRUE(weight.find(part) != std::string::npos) << part;
  }
  for (const char* part : {".ping_pong = true", ".ping_pong = false", ".weight_stages = 0",
                           ".resident_taps = 0", ".group_pitch = 10", ".weights_transposed = true",
                           ".cells = Extents{.samples = 1, .axes = {1, 25, 8}}"}) {
    EXPECT_TRUE(forward.find(part) != std::string::npos) << part;
  }
  for (const char* part : {".shares_panels = true", ".shares_panels = false", ".consumers = 3"}) {
    EXPECT_TRUE(weight.find(part) != std::string::npos) << part;
  }
}

TEST(Wgmma, TheGroupedLayersReachEveryKindOfBundle) {
  const auto [forward, weight] = sources_of(grouped_layers());
  for (const char* part : {".leaks = true", ".leaks = false", ".steps = 3", ".matrices = 2",
                           ".ping_pong = false", ".weights_transposed = true"}) {
    EXPECT_TRUE(forward.find(part) != std::string::npos) << part;
  }
  EXPECT_TRUE(weight.find(".line_bytes = 32") != std::string::npos);
}

void check_on_a_gpu(const std::vector<Problem>& problems) {
  check_chosen_programs(problems, programs_for, 90, 90);
}

TEST(Wgmma, ProgramsConformOnAGpu) { check_on_a_gpu(layers()); }

TEST(Wgmma, GroupedProgramsConformOnAGpu) { check_on_a_gpu(grouped_layers()); }

TEST(Wgmma, SaysWhyItDeclines) {
  const auto refusal = [](const std::string& text) {
    const gpu::Programs programs{gpu::offer_gemm_wgmma};
    return programs.on(kSmallHopper, parse_problem(text), gpu::Recipe()).refusal;
  };
  const std::string wide = " c=32 k=32 in=16 kernel=3 x=last y=last ";
  EXPECT_THAT(refusal("weight f32" + wide + "out=14"), HasSubstr("only bf16 and f16"));
  EXPECT_THAT(refusal("forward f16 c=32 k=32 in=16 kernel=3 out=14 x=last"),
              HasSubstr("must be channels-last"));
  EXPECT_THAT(refusal("data f16" + wide + "out=16 pad=1 padding_mode=reflect"),
              HasSubstr("only circular"));
  EXPECT_THAT(refusal("forward f16" + wide + "out=46 pad=16 padding_mode=circular"),
              HasSubstr("narrower than x"));
  EXPECT_THAT(refusal("forward f16 g=32 c=2 k=8 in=16 out=16 kernel=1"), HasSubstr("groups of 4"));
  EXPECT_THAT(refusal("data f16 g=2" + wide + "out=14 accumulate"),
              HasSubstr("only in the weight"));
}

}  // namespace
}  // namespace faltung::testing
