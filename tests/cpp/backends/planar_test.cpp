// Few random problems are wide or long enough for cuda.planar's routes, rings and strips. These
// are, on a GPU with so few multiprocessors that each block has many jobs.
#include <gmock/gmock.h>

#include "backends/gpu/solvers.hpp"
#include "harness/chosen_programs.hpp"
#include "harness/covering_list.hpp"
#include "harness/environment.hpp"

namespace faltung::testing {
namespace {

using ::testing::HasSubstr;

constexpr gpu::Hardware kSmallHopper{.capability = 90, .multiprocessors = 2};

std::vector<Problem> parsed(std::initializer_list<const char*> texts) {
  std::vector<Problem> problems;
  for (const char* text : texts) problems.push_back(canonical(parse_problem(text)));
  return problems;
}

std::vector<Problem> forward_layers() {
  return parsed({
      // These can come by rows.
      "forward bf16 n=5 c=40 k=20 in=19x24 out=19x24 kernel=3 pad=1 bias=y residual=first",
      "forward f32 n=2 c=70 k=75 in=604 out=604 kernel=5 dilation=3 pad=6 activation=silu",
      "forward f16 n=2 c=24 k=136 in=5x11x144 out=3x6x72 kernel=3 stride=2 pad=1",
      "forward f32 n=7 c=20 k=16 in=27x24 out=14x12 kernel=1 stride=2 accumulate",
      "data f16 n=3 c=24 k=40 in=32x48 out=16x24 kernel=4 stride=2 pad=1 bias=x",
      "data bf16 n=3 c=16 k=72 in=1600 out=200 kernel=16 stride=8 pad=4",
      "data f32 n=3 c=12 k=17 in=33x33 out=16x16 kernel=3 stride=2 accumulate",
      "data bf16 n=2 c=16 k=24 in=7x22x32 out=4x11x16 kernel=3 stride=2 pad=1",
      "forward bf16 n=2 g=3 c=32 k=24 in=704 out=384 kernel=2 dilation=320",
      // These come by runs.
      "forward bf16 n=9 c=72 k=200 in=14x14 out=14x14 kernel=3 pad=1",
      "data f32 n=2 c=19 k=30 in=33x33 out=33x33 kernel=3 dilation=12 pad=12",
      "data f16 n=3 g=2 c=12 k=20 in=29x37 out=10x12 kernel=1x4 stride=3",
      // And these are read one element at a time.
      "data f16 n=28 c=19 k=70 in=7x7 out=7x7 kernel=3 pad=1 accumulate",
      "forward bf16 n=2 c=24 k=32 in=35x131 out=17x65 kernel=3 stride=2 bias=y activation=relu",
  });
}

std::vector<Problem> weight_layers() {
  return parsed({
      "weight bf16 n=3 c=72 k=40 in=13x24 out=13x24 kernel=3 pad=1 bias=y",
      "weight f32 n=3 c=36 k=136 in=14x14 out=14x14 kernel=3 pad=1 accumulate",
      "weight f16 n=3 c=20 k=24 in=56x56 out=28x28 kernel=3 stride=2 pad=1 w=last",
      "weight f32 n=2 c=32 k=17 in=4x5x136 out=3x5x136 kernel=2x3x5 pad=0x1x2",
      "weight f16 n=3 c=24 k=32 in=304 out=304 kernel=11 dilation=5 pad=25",
      "weight bf16 n=3 c=16 k=72 in=1600 out=200 kernel=16 stride=8 pad=4",
      "weight bf16 n=2 g=3 c=24 k=16 in=17x33 out=8x16 kernel=3 stride=2 bias=y",
      "weight f32 n=2 c=64 k=24 in=704 out=384 kernel=2 dilation=320",
      "weight f16 n=2 c=16 k=264 in=5x16 out=5x16 kernel=1 bias=y",
      // These copy y first.
      "weight bf16 n=5 c=20 k=36 in=14x14 out=14x14 kernel=3 pad=1",
      "weight f16 n=4 c=16 k=24 in=3x7x7 out=3x7x7 kernel=3 pad=1 bias=y",
      "weight f32 n=2 c=20 k=9 in=33x33 out=33x33 kernel=3 dilation=12 pad=12",
      "weight bf16 n=2 g=2 c=12 k=8 in=5x301 out=3x302 kernel=3x8 pad=0x4",
  });
}

std::vector<gpu::Program> programs_for(const Problem& problem) {
  return sample_programs("cuda.planar", problem, kSmallHopper, 4);
}

std::string sources_of(const std::vector<Problem>& problems) {
  std::string text;
  for (const Problem& problem : problems)
    text += chosen_sources(problem, programs_for, kSmallHopper);
  return text;
}

TEST(Planar, TheseLayersReachEveryPartOfItsKernels) {
  const std::string forward = sources_of(forward_layers());
  const std::string weight = sources_of(weight_layers());
  for (const char* part :
       {"RowRoute{0}", "RowRoute{1}", ".access_bytes = 2", ".consumers = 2", ".consumers = 3"}) {
    EXPECT_TRUE(forward.find(part) != std::string::npos) << part;
    EXPECT_TRUE(weight.find(part) != std::string::npos) << part;
  }
  for (const char* part : {".resident_k_tiles = 0", ".resident_k_tiles = 3", ".steps = 2",
                           ".result_vector = 1", ".result_vector = 8"}) {
    EXPECT_TRUE(forward.find(part) != std::string::npos) << part;
  }
  for (const char* part :
       {".flat = true", ".flat = false", ".filter_rows = 3", ".parts = 2", ".line_bytes = 64"}) {
    EXPECT_TRUE(weight.find(part) != std::string::npos) << part;
  }
}

TEST(Planar, ForwardProgramsConformOnAGpu) {
  check_chosen_programs(forward_layers(), programs_for, 90, 90);
}

TEST(Planar, WeightProgramsConformOnAGpu) {
  check_chosen_programs(weight_layers(), programs_for, 90, 90);
}

TEST(Planar, SaysWhyItDeclines) {
  const auto refusal = [](const char* text) {
    const gpu::Programs programs{gpu::offer_gemm_planar};
    return programs.on(kSmallHopper, parse_problem(text), gpu::Recipe()).refusal;
  };
  EXPECT_THAT(refusal("forward f16 c=32 k=32 in=16 out=14 kernel=3 x=last"),
              HasSubstr("channels-first"));
  EXPECT_THAT(refusal("forward f16 g=4 c=4 k=32 in=16 out=14 kernel=3"), HasSubstr("8 channels"));
  EXPECT_THAT(refusal("weight f16 c=30 k=32 in=9x9 out=7x7 kernel=3"), HasSubstr("in fours"));
}

}  // namespace
}  // namespace faltung::testing
