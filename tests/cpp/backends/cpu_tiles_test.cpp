// The CPU kernels where random problems seldom take them: past one tile along each loop, at the
// ends of the integers, and on threads that come and go.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <thread>
#include <vector>

#include "backends/cpu/cpu.hpp"
#include "backends/cpu/simd/processor.hpp"
#include "backends/cpu/threads.hpp"
#include "faltung/faltung.hpp"
#include "harness/conformance.hpp"
#include "harness/environment.hpp"
#include "planner/offers/offers.hpp"
#include "problem/shape.hpp"
#include "support/text.hpp"

namespace faltung::testing {
namespace {

/// Returns the recipes that it has checked.
std::string check_tuned_kernels(const std::string& text) {
  std::vector<Solver> solvers = cpu::solvers();
  std::erase_if(solvers, [](const Solver& solver) {
    return solver.kind == Solver::Kind::vendor || solver.name == "cpu.reference";
  });
  const Problem problem = parse_problem(text);
  const auto candidates = ranked(Planner(solvers).explain(problem, Device::cpu(), kAllowAll));
  EXPECT_GT(check_candidates(problem, Device::cpu(), candidates), 0) << text;
  std::string recipes;
  for (const Candidate& candidate : candidates) recipes += candidate.recipe;
  return recipes;
}

/// Checks a shape in each pass and layout. The dtype, the bias and accumulation vary from one of
/// those to the next.
void check_shape(const std::string& shape) {
  constexpr std::array kVariants{"f32", "f32 accumulate", "bf16", "f32", "f64 accumulate"};
  constexpr std::array kPasses{std::pair("forward", " bias=y"), std::pair("data", " bias=x"),
                               std::pair("weight", " bias=y"), std::pair("weight", " bias=x")};
  std::size_t variant = shape.size();
  for (const auto& [pass, bias] : kPasses) {
    for (const char* layout : {"x=first w=first y=first", "x=last w=last y=last"}) {
      if (++variant % 3 != 0 && samples() < kDefaultSamples) continue;
      check_tuned_kernels(concat(pass, ' ', kVariants.at(variant % kVariants.size()), ' ', shape,
                                 ' ', layout, bias));
    }
  }
}

struct Shape {
  const char* name;
  const char* text;
};

std::ostream& operator<<(std::ostream& out, const Shape& shape) { return out << shape.text; }

constexpr std::array kShapes{
    Shape{"ManySourceChannels", "c=1201 k=19 in=7x6 out=7x6 kernel=3 pad=1"},
    Shape{"ManyTargetChannels", "c=21 k=1203 in=5x7 out=5x7 kernel=3 pad=1"},
    Shape{"LargeImage", "c=3 k=2 in=211x197 out=211x197 kernel=3 pad=1"},
    Shape{"LargeStridedImage", "c=2 k=5 in=230x201 out=115x101 kernel=4x3 stride=2 pad=1"},
    Shape{"LongDilatedSequence", "c=3 k=4 in=30011 out=30011 kernel=3 dilation=700 pad=1400"},
    Shape{"ManyGroups", "n=2 g=61 c=4 k=4 in=17x19 out=17x19 kernel=3 pad=1"},
    Shape{"WideGroups", "n=2 g=7 c=12 k=20 in=13x14 out=13x14 kernel=3 pad=1"},
    Shape{"Volume", "c=9 k=10 in=11x21x18 out=11x19x20 kernel=3 pad=1x0x2"},
    Shape{"Pointwise", "n=3 c=24 k=40 in=37x41 out=37x41 kernel=1"},
    Shape{"Patches", "n=7 c=3 k=20 in=2x70x85 out=1x14x17 kernel=2x5x5 stride=2x5x5"},
    Shape{"DepthwiseImage", "g=8 in=150x131 out=150x131 kernel=3 pad=1"},
    Shape{"DepthwiseVolume", "g=9 in=23x25x27 out=12x25x14 kernel=3 stride=2x1x2 pad=1"},
    Shape{"DepthwiseWholeVectors", "g=32 in=4x19x45 out=4x19x23 kernel=3 stride=1x1x2 pad=1"},
    Shape{"DepthwiseSmallPlanes", "n=3 g=208 in=7x7 out=7x7 kernel=3 pad=1"},
    Shape{"DepthwiseUnevenBorders", "n=2 g=48 in=9x26 out=9x29 kernel=5 pad=2x4"},
    Shape{"DepthwiseDilatedBorders", "g=32 in=8x41 out=8x41 kernel=3x7 dilation=2 pad=2x6"},
    Shape{"DepthwiseWideBorders", "g=16 in=3x4000 out=3x4020 kernel=3 pad=1x11"},
    Shape{"DepthwiseDilatedRows",
          "g=3 in=190x75 out=95x75 kernel=5x4 stride=2x1 dilation=3 pad=6x4"},
    Shape{"DepthwiseSequence", "g=5 in=20000 out=20000 kernel=5 dilation=7 pad=14"},
    Shape{"HugePadding", "n=2 g=3 in=5x9 out=3x3 kernel=2 stride=1000000000000 pad=1000000000000"},
    Shape{"HugeDilation",
          "n=2 g=3 in=6x9 out=6x9 kernel=3 dilation=1000000000000 pad=1000000000000"},
    Shape{"OnlyPadding", "g=2 in=4x4 out=3x9 kernel=2 pad=0x500"},
};

class CpuShape : public ::testing::TestWithParam<Shape> {};

TEST_P(CpuShape, EveryKernelConforms) { check_shape(GetParam().text); }

INSTANTIATE_TEST_SUITE_P(Tiles, CpuShape, ::testing::ValuesIn(kShapes),
                         [](const auto& test) { return test.param.name; });

/// Under a sanitizer or an emulator, the last one has to do.
std::vector<const char*> sample_of(const std::vector<const char*>& problems) {
  return samples() < kDefaultSamples ? std::vector{problems.back()} : problems;
}

TEST(CpuTiles, TakeTheirMarginsFromX) {
  for (const char* text : sample_of({
           "forward f32 c=3 k=2 in=211x197 out=211x197 kernel=5 pad=2 padding_mode=reflect",
           "weight f32 g=8 in=150x131 out=75x66 kernel=3 stride=2 pad=1 "
           "padding_mode=zeros,replicate",
           "data f32 g=5 in=20000 out=10000 kernel=5 stride=2 dilation=7 pad=14 "
           "padding_mode=circular",
           "forward f64 c=2 in=3x2 out=40x40 kernel=2 dilation=900 pad=460 padding_mode=reflect",
       })) {
    check_tuned_kernels(text);
  }
}

TEST(CpuTiles, EachGetTheirOwnResidualAndOneActivation) {
  for (const char* text : sample_of({
           "forward f32 c=1201 k=19 in=7x6 out=7x6 kernel=3 pad=1 x=last y=last residual=last",
           "forward f32 g=8 in=150x131 out=150x131 kernel=3 pad=1 residual=first",
           "data f16 c=5 k=2 in=231x201 out=116x101 kernel=3 stride=2 pad=1 residual=last",
       })) {
    check_tuned_kernels(concat(text, " activation=leaky_relu slope=0.5"));
  }
}

TEST(CpuTiles, StepAroundThinBordersOfTheProduct) {
  for (const char* text : sample_of({
           "forward f32 c=5 k=19 in=70x131 out=70x131 kernel=3 pad=1 bias=y",
           "data f32 c=3 k=4 in=30x41x50 out=15x41x25 kernel=3 stride=2x1x2 pad=1 accumulate",
       })) {
    EXPECT_THAT(check_tuned_kernels(concat(text, " x=last w=last y=last")),
                ::testing::HasSubstr(",direct,clipped"));
  }
}

TEST(CpuTiles, KeepPairsOfBf16Together) {
  if (!cpu::current_processor().has_bf16_dot)
    GTEST_SKIP() << "this processor has no bf16 dot product";
  for (const char* text : sample_of({
           "forward bf16 c=1202 k=19 in=7x6 out=7x6 kernel=3 pad=1 x=last w=last y=last",
           "forward bf16 n=2 c=6 k=5 in=9x8 out=7x6 kernel=3 x=505,1,56,7 y=last",  // Odd pixels.
           "forward bf16 c=6 k=5 in=9x8 out=7x6 kernel=3 x=0,0,8,1",  // A channel that repeats.
           "data bf16 c=3 k=6 in=211x197 out=211x197 kernel=3 pad=1",
           "weight bf16 n=14 c=4 k=5 in=61x55 out=61x55 kernel=3 pad=1 bias=y",
           "weight bf16 c=3 k=4 in=210x197 out=210x197 kernel=3 dilation=60 pad=60",
           "weight bf16 c=3 k=4 in=30012 out=15006 kernel=3 stride=2 pad=1",
       })) {
    EXPECT_THAT(check_tuned_kernels(text), ::testing::HasSubstr(",pairs"));
  }
}

TEST(CpuTiles, RoundShortSumsOfPairsInTheKernel) {
  if (!cpu::current_processor().has_bf16_dot)
    GTEST_SKIP() << "this processor has no bf16 dot product";
  for (const char* text : sample_of({
           "forward bf16 n=2 g=3 c=6 k=7 in=37x41 out=37x41 kernel=1 x=last y=last bias=y",
           "data bf16 c=37 k=56 in=23x19 out=12x10 kernel=3 stride=2 pad=1 x=last w=last y=last",
           "forward bf16 n=2 g=2 c=4 k=3 in=70x13 out=70x13 kernel=3 pad=1 bias=y",
       })) {
    EXPECT_THAT(check_tuned_kernels(text), ::testing::HasSubstr(",direct,pairs"));
  }
}

TEST(CpuTiles, LetNarrowGroupsShareAVector) {
  const int lanes = cpu::current_processor().lanes(DType::f32);
  if (lanes == 1) GTEST_SKIP() << "this processor has no vectors";
  for (const int width : {2, std::min(lanes, 8)}) {
    for (const char* text : sample_of({
             "forward f32 n=2 g=35 in=9x14 out=9x14 kernel=3 pad=1 residual=last activation=relu",
             "forward f32 g=2 in=4x7x33 out=2x7x17 kernel=3 stride=2x1x2 pad=1 accumulate",
             "forward bf16 g=3 in=90 out=90 kernel=7 dilation=3 pad=9 padding_mode=reflect",
             "data f32 n=2 g=11 in=13x30 out=7x15 kernel=3x5 stride=2 pad=1x2 bias=x",
             "weight f32 n=2 g=11 in=8x37 out=8x37 kernel=3 pad=1 bias=y",
             "weight f16 g=9 in=5x6x21 out=5x3x11 kernel=3 stride=1x2x2 pad=1 accumulate",
             "forward f32 n=2 g=11 in=8x37 out=8x37 kernel=3 pad=1 bias=y",
         })) {
      for (const char* layout : {"x=first w=first y=first", "x=last w=last y=last"}) {
        EXPECT_THAT(check_tuned_kernels(concat(text, " c=", width, " k=", width, ' ', layout)),
                    ::testing::HasSubstr("cpu.depthwise"));
      }
    }
  }
}

/// One plan for a sum of 2^24 terms, which a running total in f32 would get badly wrong.
class LongSum {
 public:
  explicit LongSum(std::size_t max_workspace = Policy::kDefaultMaxWorkspace)
      : plan_(Planner(cpu::solvers())
                  .plan(parse_problem(
                            "weight f32 n=4096 in=4096 out=4096 kernel=1 x=0,0,1 y=0,0,1 bias=y"),
                        Device::cpu(), {.deterministic = true, .max_workspace = max_workspace})) {}

  /// The weight gradient and the bias gradient, each over the number of terms.
  [[nodiscard]] std::array<float, 2> means(int threads) const {
    std::vector<float> values(4096, 0.7F);
    alignas(16) std::array<float, 2> sums{};
    const Buffer workspace(plan_->workspace_size(), Device::cpu(), {});
    plan_->run({values.data(), sums.data(), values.data(), &sums[1]}, workspace.bytes(),
               {.threads = threads});
    return {sums[0] * 0x1p-24F, sums[1] * 0x1p-24F};
  }

 private:
  std::shared_ptr<const Plan> plan_;
};

TEST(CpuSums, StayAccurateWithAndWithoutAWorkspace) {
  for (const std::size_t max_workspace : {Policy::kDefaultMaxWorkspace, std::size_t{0}}) {
    const auto [weight, bias] = LongSum(max_workspace).means(0);
    EXPECT_NEAR(weight, 0.49, 0.49e-5);
    EXPECT_NEAR(bias, 0.7, 0.7e-5);
  }
}

TEST(CpuThreads, DoEveryTaskOnceAndInTheOrderThatTheyAnnounce) {
  for (const int threads : {1, 2, 7}) {
    for (const int count : {0, 1, 3, 8, 1001}) {
      std::vector<std::atomic<int>> visits(count);
      cpu::share_tasks(count, {.threads = threads}, [&](cpu::Tasks& tasks) {
        std::optional<int64_t> announced;
        while (const auto task = tasks.next()) {
          EXPECT_EQ(announced.value_or(*task), *task);
          ++visits.at(*task);
          announced = tasks.peek();
        }
      });
      for (const std::atomic<int>& each : visits) EXPECT_EQ(each, 1) << threads << ' ' << count;
    }
  }
}

TEST(CpuThreads, NeedOnlyOneOfAPoolsThreads) {
  struct Busy final : ThreadPool {
    int runs = 0;
    void run(int parts, const std::function<void(int)>& work) override {
      ++runs;
      work(parts - 1);
    }
  } pool;
  std::vector<int> visits(3);
  cpu::share_tasks(3, {.threads = 5, .pool = &pool}, [&](cpu::Tasks& tasks) {
    while (const auto task = tasks.next()) ++visits.at(*task);
  });
  EXPECT_EQ(pool.runs, 1);
  EXPECT_THAT(visits, ::testing::Each(1));
}

TEST(CpuThreads, TakeOverTheShareOfOneThatIsIdle) {
  std::array<cpu::Share, 2> shares{{{.next = 0, .end = 3}, {.next = 3, .end = 5}}};
  cpu::Tasks tasks(shares, 1);
  std::vector<int64_t> order;
  while (const auto task = tasks.next()) order.push_back(*task);
  EXPECT_EQ(order, (std::vector<int64_t>{3, 4, 0, 1, 2}));
}

TEST(CpuThreads, ShareOnePlanAndGetTheSameBits) {
  const LongSum sum;
  const auto expected = sum.means(1);
  std::vector<std::thread> callers;
  for (const int threads : {2, 5, 16}) {
    callers.emplace_back([&, threads] { EXPECT_EQ(sum.means(threads), expected); });
  }
  for (std::thread& caller : callers) caller.join();
}

TEST(CpuThreads, AForkedChildCanRunWhatItsParentHas) {
  const LongSum sum;
  const auto expected = sum.means(2);
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    alarm(120);  // The failure that is looked for is a hang.
    _exit(sum.means(2) == expected ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace faltung::testing
