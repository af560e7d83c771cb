// Few random problems write only a few channels, or are large enough for several boxes. These do,
// on a GPU with so few multiprocessors that blocks start and end in the middle of a walk.
#include <gmock/gmock.h>

#include <climits>

#include "backends/gpu/solvers.hpp"
#include "harness/chosen_programs.hpp"

namespace faltung::testing {
namespace {

using ::testing::HasSubstr;

constexpr gpu::Hardware kSmallAmpere{
    .capability = 86, .multiprocessors = 3, .shared_bytes = 99 << 10};

std::vector<Problem> layers() {
  std::vector<Problem> problems;
  for (const char* text :
       {"forward bf16 n=3 c=72 k=3 in=21x76 out=21x76 kernel=3 pad=1 bias=y x=last y=last",
        "forward f16 n=2 c=37 k=2 in=13x72 out=11x69 kernel=3x5 pad=0x1 activation=relu",
        "forward f32 n=5 c=20 k=1 in=9x41 out=10x41 kernel=2x3 pad=1 residual=first",
        // Strides, with positions of x that no window reaches.
        "data bf16 n=3 c=3 k=64 in=30x144 out=15x72 kernel=4 stride=2 pad=1 bias=x",
        "data f16 n=2 c=3 k=16 in=23x90 out=11x43 kernel=7 stride=2 pad=3 x=last y=last",
        "data f32 n=3 c=4 k=12 in=17x130 out=5x32 kernel=2x3 stride=3x4 accumulate y=last",
        // Volumes and rows.
        "data bf16 n=2 c=1 k=32 in=7x19x40 out=7x19x40 kernel=3 pad=1",
        "data f16 n=2 c=2 k=24 in=9x26x70 out=5x13x35 kernel=3 stride=2 pad=1 x=last y=last",
        "forward f32 n=2 c=9 k=2 in=5x11x36 out=5x9x36 kernel=1x3x3 pad=0x0x1 bias=y y=last",
        "forward bf16 n=3 c=32 k=1 in=1304 out=1304 kernel=7 pad=3 bias=y",
        "data f32 n=1 c=8 k=40 in=2101 out=700 kernel=5 stride=3 pad=2 x=last y=last"}) {
    problems.push_back(canonical(parse_problem(text)));
  }
  return problems;
}

std::vector<gpu::Program> programs_for(const Problem& problem) {
  return sample_programs("cuda.col2im", problem, kSmallAmpere, 5);
}

TEST(Col2im, TheseLayersReachEveryPartOfItsKernel) {
  std::string sources;
  for (const Problem& problem : layers())
    sources += chosen_sources(problem, programs_for, kSmallAmpere);
  for (const char* part : {".matrices = 1", ".matrices = 2", ".matrices = 4", ".vector = 0",
                           ".vector = 1", ".vector = 2", ".vector = 4", ".vector = 8"}) {
    EXPECT_TRUE(sources.find(part) != std::string::npos) << part;
  }
}

TEST(Col2im, ProgramsConformOnAGpu) { check_chosen_programs(layers(), programs_for, 80, INT_MAX); }

TEST(Col2im, SaysWhyItDeclines) {
  const auto refusal = [](const std::string& text) {
    const Problem problem = canonical(parse_problem("forward f16 c=16 kernel=3 " + text));
    return gpu::offer_gemm_col2im(problem, kSmallAmpere, gpu::Recipe()).refusal;
  };
  EXPECT_THAT(refusal("k=9 in=8x8 out=6x6"), HasSubstr("writes up to 8"));
  EXPECT_THAT(refusal("k=3 in=8x8 out=4x4 dilation=2"), HasSubstr("adjacent taps"));
  EXPECT_THAT(refusal("k=3 in=8x8 out=3x3 stride=2"), HasSubstr("only in the data pass"));
  EXPECT_THAT(refusal("k=3 in=7x7 out=5x5"), HasSubstr("aligned words"));
}

}  // namespace
}  // namespace faltung::testing
