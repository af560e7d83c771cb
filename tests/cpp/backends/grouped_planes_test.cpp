// Few random problems have groups in fours and planes that cuda.grouped_planes cuts into bands.
// These do, on a GPU with so few multiprocessors that each block goes round its stages.
#include <gmock/gmock.h>

#include <climits>

#include "backends/gpu/solvers.hpp"
#include "harness/chosen_programs.hpp"
#include "harness/covering_list.hpp"
#include "harness/environment.hpp"

namespace faltung::testing {
namespace {

using ::testing::HasSubstr;

constexpr gpu::Hardware kSmallAmpere{
    .capability = 86, .multiprocessors = 2, .shared_bytes = 99 << 10};

std::vector<Problem> layers() {
  std::vector<Problem> problems;
  for (const char* text :
       {"forward bf16 n=9 g=3 c=16 k=16 in=14x14 out=14x14 kernel=3 pad=1 bias=y",
        "data f16 n=3 g=2 c=24 k=24 in=30x28 out=30x28 kernel=3 pad=1 activation=relu",
        "weight bf16 n=5 g=2 c=24 k=24 in=17x28 out=17x28 kernel=3 pad=1 bias=y",
        "forward f32 n=3 g=2 c=12 k=20 in=23x19 out=23x19 kernel=3 pad=1 bias=y",
        "weight f32 n=7 g=3 c=4 k=4 in=31x24 out=31x24 kernel=3 pad=1 accumulate",
        // Strides and dilations.
        "forward f16 n=3 g=3 c=8 k=8 in=40x36 out=20x18 kernel=3 stride=2 pad=1",
        "data bf16 n=3 g=3 c=8 k=4 in=37x36 out=19x18 kernel=3 stride=2 pad=1 bias=x",
        "data f32 n=2 g=2 c=4 k=12 in=18x22 out=9x11 kernel=4 stride=2 pad=1",
        "weight f16 n=3 g=2 c=12 k=8 in=26x32 out=11x14 kernel=3 stride=2 dilation=2",
        // Rows that are not aligned in pairs.
        "forward bf16 n=4 g=2 c=4 k=12 in=18x21 out=18x21 kernel=5 pad=2",
        "weight f16 n=4 g=2 c=8 k=12 in=18x21 out=18x21 kernel=2x3 pad=1 bias=y",
        // Parts of one long row.
        "data bf16 n=2 g=2 c=12 k=12 in=3002 out=3002 kernel=5 pad=2",
        "weight f32 n=2 g=2 c=20 k=8 in=2501 out=1251 kernel=7 stride=2 pad=3 bias=y"}) {
    problems.push_back(canonical(parse_problem(text)));
  }
  return problems;
}

std::vector<gpu::Program> programs_for(const Problem& problem) {
  return sample_programs("cuda.grouped_planes", problem, kSmallAmpere, 4);
}

TEST(GroupedPlanes, TheseLayersReachEveryPartOfItsKernels) {
  std::string sources;
  for (const Problem& problem : layers()) {
    const std::vector<gpu::Program> programs = programs_for(problem);
    EXPECT_FALSE(programs.empty()) << to_string(problem);
    for (const gpu::Program& program : programs) sources += program.launches.front().source.text;
  }
  for (const char* part : {".pack = 1", ".pack = 2", ".vector = 8", ".roles = 3", ".octets = 2",
                           ".stages = 1", ".stages = 3", ".bias = true"}) {
    EXPECT_TRUE(sources.find(part) != std::string::npos) << part;
  }
}

TEST(GroupedPlanes, ProgramsConformOnAGpu) {
  check_chosen_programs(layers(), programs_for, 80, INT_MAX);
}

TEST(GroupedPlanes, SaysWhyItDeclines) {
  const auto refusal = [](const std::string& text) {
    const Problem problem = canonical(parse_problem("forward f16 g=2 kernel=3 pad=1 " + text));
    return gpu::offer_grouped_planes(problem, kSmallAmpere, gpu::Recipe()).refusal;
  };
  EXPECT_THAT(refusal("c=6 k=8 in=8x8 out=8x8"), HasSubstr("in fours"));
  EXPECT_THAT(refusal("c=8 k=8 in=12x12 out=4x4 stride=3"), HasSubstr("strides up to 2"));
  EXPECT_THAT(refusal("c=8 k=8 in=8x8 out=8x8 accumulate"), HasSubstr("only in the weight"));
  EXPECT_THAT(refusal("c=8 k=8 in=8x8 out=8x8 x=last"), HasSubstr("contiguous"));
  EXPECT_THAT(refusal("c=8 k=8 in=7x7 out=7x7"), HasSubstr("four bytes"));
}

}  // namespace
}  // namespace faltung::testing
