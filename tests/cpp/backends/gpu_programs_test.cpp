// The GPU's own solvers are functions of a problem and of hardware, so they can be asked about GPUs
// that are not there.
#include <gtest/gtest.h>

#include <set>

#include "backends/cpu/reference.hpp"
#include "backends/gpu/execute.hpp"
#include "backends/gpu/solvers.hpp"
#include "harness/conformance.hpp"
#include "harness/covering_list.hpp"
#include "harness/environment.hpp"
#include "harness/problems.hpp"
#include "problem/merging.hpp"

namespace faltung::testing {
namespace {

using gpu::Hardware;
using gpu::Program;
using Programs = std::vector<std::pair<Problem, Program>>;

/// With so few multiprocessors, even a small problem gives each block many jobs.
constexpr std::array kSmallGpus{
    Hardware{.capability = 90, .multiprocessors = 2},
    Hardware{.capability = 86, .multiprocessors = 1, .shared_bytes = 99 << 10},
    Hardware{.capability = 75, .multiprocessors = 1, .shared_bytes = 64 << 10},
};

/// A solver that takes none of this many random problems of one pass is taken to decline them all.
constexpr int kMaxDraws = 3000;

std::optional<std::pair<Problem, Program>> draw_program(const Solver& solver, Pass pass,
                                                        const Hardware& hardware,
                                                        std::mt19937_64& engine) {
  for (int draw = 0; draw < kMaxDraws; ++draw) {
    Problem problem = random_problem(engine);
    if (is_empty(problem) || problem.pass != pass) continue;
    if (is_for_sequences(solver)) problem = with_sequences(problem, solver, engine);
    const std::vector<Program> programs = programs_of(solver, problem, hardware);
    if (programs.empty()) continue;
    Program program = programs[engine() % programs.size()];
    program.options.insert(0, concat(solver.name, ' '));
    return std::pair(problem, program);
  }
  return std::nullopt;
}

/// Random problems, each with one program. However few they are, every solver that runs on the
/// hardware is there in every pass that it has.
Programs random_programs(const Hardware& hardware) {
  std::mt19937_64 engine(setting("FALTUNG_TEST_SEED", 3) + hardware.capability);
  Programs drawn;
  for (const Solver& solver : gpu::own_solvers(Device::Kind::cuda)) {
    if (solver.kind != Solver::Kind::own) continue;
    for (int taken = 0; taken < std::max(samples() / 2, 3); ++taken) {
      const int passes = solver.name == "cuda.col2im" ? 2 : 3;
      auto next = draw_program(solver, static_cast<Pass>(taken % passes), hardware, engine);
      if (!next) {
        // Only a solver that needs newer instructions may have nothing at all.
        EXPECT_TRUE(taken == 0 && !solver.offer.target<gpu::Programs>()->portable &&
                    hardware.capability != 90)
            << solver.name;
        break;
      }
      drawn.push_back(*std::move(next));
    }
  }
  return drawn;
}

class SmallGpu : public ::testing::TestWithParam<Hardware> {};

TEST_P(SmallGpu, ProgramsFitTheHardware) {
  for (const auto& [problem, program] : random_programs(GetParam())) {
    SCOPED_TRACE(concat(program.options, " on ", to_string(problem)));
    EXPECT_GT(program.cost, 0);
    EXPECT_LT(program.cost, 1);
    for (const gpu::Launch& launch : program.launches) {
      EXPECT_GE(launch.blocks, 1);
      EXPECT_LE(launch.threads, 1024);
      EXPECT_LE(launch.shared_bytes, GetParam().shared_bytes);
    }
  }
}

std::vector<Program> causal_programs(const Problem& problem) {
  std::vector<Program> programs;
  for (const Solver& solver : gpu::own_solvers(Device::Kind::cuda)) {
    if (!solver.name.starts_with("cuda.causal")) continue;
    std::ranges::move(programs_of(solver, problem, kSmallGpus.front()),
                      std::back_inserter(programs));
  }
  return programs;
}

TEST(CausalFilter, ANewLengthCompilesNothing) {
  const auto sources = [&](const std::string& layer, int length, int segments) {
    const Problem problem = parse_problem(
        concat(layer, " g=64 in=", length, " out=", length, " kernel=4 pad=3 segments=", segments));
    std::set<std::string> texts;
    for (const Program& program : causal_programs(problem)) {
      for (const gpu::Launch& launch : program.launches) texts.insert(launch.source.text);
    }
    return texts;
  };
  for (const char* order : {"first", "last"}) {
    const std::string both = concat(" bf16 activation=silu x=", order, " y=", order);
    for (const std::string& layer :
         {concat("forward", both), concat("backward", both, " dw=first dx=", order)}) {
      const std::set<std::string> first = sources(layer, 2048, 0);
      EXPECT_FALSE(first.empty()) << layer;
      for (const int length : {2, 77, 1000, 100'001})
        EXPECT_EQ(sources(layer, length, length % 5), first) << layer << " at " << length;
    }
  }
}

bool same_launches(const Program& a, const Program& b) {
  return std::ranges::equal(a.launches, b.launches, [](const auto& left, const auto& right) {
    return std::tie(left.source, left.blocks, left.threads, left.shared_bytes) ==
           std::tie(right.source, right.blocks, right.threads, right.shared_bytes);
  });
}

TEST_P(SmallGpu, ARecipeGivesItsProgramBack) {
  std::mt19937_64 engine(5);
  int rebuilt = 0;
  for (int draw = 0; draw < 150; ++draw) {
    const Problem problem = random_problem(engine);
    for (const Solver& solver : gpu::own_solvers(Device::Kind::cuda)) {
      if (is_empty(problem) || solver.kind != Solver::Kind::own) continue;
      for (const Program& program : programs_of(solver, problem, GetParam())) {
        const std::vector<Program> again =
            programs_of(solver, problem, GetParam(), gpu::Recipe(program.options));
        const auto same = std::ranges::find(again, program.options, &Program::options);
        EXPECT_TRUE(same != again.end() && same_launches(*same, program))
            << solver.name << '[' << program.options << "] on " << to_string(problem);
        ++rebuilt;
      }
    }
  }
  EXPECT_GT(rebuilt, 300);
}

TEST(Recipes, OneThatTheCostModelWouldNotOfferIsStillRebuilt) {
  const Problem problem =
      parse_problem("forward bf16 n=64 c=256 k=256 in=28x28 out=28x28 kernel=1");
  const gpu::Recipe narrow("tile=128x64");
  const auto has_it = [&](const gpu::Recipe& wanted) {
    const auto programs = gpu::offer_pointwise(problem, {.capability = 90}, wanted).programs;
    return std::ranges::count(programs, narrow.text(), &Program::options) == 1;
  };
  EXPECT_FALSE(has_it(gpu::Recipe()));
  EXPECT_TRUE(has_it(narrow));
}

void check_programs(const Programs& programs, const Hardware& hardware) {
  const Device device = Device::cuda();
  if (const std::string why = unavailable(device); !why.empty()) GTEST_SKIP() << why;
  gpu::Gpu& native = gpu::Gpu::at(device);
  const Hardware& real = native.hardware();
  if (real.capability < hardware.capability || real.shared_bytes < hardware.shared_bytes ||
      (hardware.capability == 90 && real.capability != 90)) {
    GTEST_SKIP() << "this GPU cannot stand in for sm_" << hardware.capability;
  }
  // Before sm_80 the kernels have code of their own, which a later GPU can run as PTX.
  gpu::Gpu as_turing(device, {native.target().compiler, "compute_75"});
  gpu::Gpu& gpu = hardware.capability == 75 ? as_turing : native;

  for_each_index(device, programs.size(), [&](std::size_t i) {
    const Program& program = programs[i].second;
    Candidate candidate{.recipe = program.options, .traits = {.tf32 = program.tf32}};
    candidate.build = [&] { return gpu::executable(gpu, program); };
    EXPECT_EQ(check_candidates(programs[i].first, device, std::span(&candidate, 1)), 1);
  });
}

TEST_P(SmallGpu, ProgramsConformOnALargerOne) {
  check_programs(random_programs(GetParam()), GetParam());
}

void add_all(const Problem& problem, const gpu::ProgramOffer& offered, Programs& programs) {
  ASSERT_FALSE(offered.programs.empty()) << to_string(problem) << ": " << offered.refusal;
  for (const Program& program : offered.programs) programs.emplace_back(problem, program);
}

/// The weight passes of transposed depthwise layers, which few random problems are.
Programs programs_that_sum_x(const Hardware& hardware) {
  Programs programs;
  for (const char* layer : {"bf16 g=24 in=11x13x15 out=6x7x8 kernel=3 stride=2 pad=1",
                            "f32 g=6 in=150x132 out=75x66 kernel=4 stride=2 pad=1 accumulate",
                            "f16 g=16 in=16x30 out=8x10 kernel=2x3 stride=2x3",
                            "f32 g=3 in=90x101 out=90x101 kernel=3 dilation=4 pad=4",
                            "f64 g=5 in=39 out=41 kernel=2 pad=2",
                            "bf16 g=8 in=20000 out=5000 kernel=70 stride=4 pad=3"}) {
    for (const auto& [offer, order] : {std::pair(&gpu::offer_depthwise_planes, "first"),
                                       std::pair(&gpu::offer_depthwise_pixels, "last")}) {
      const Problem problem = canonical(
          parse_problem(concat("weight ", layer, " n=2 c=1 k=1 bias=x x=", order, " y=", order)));
      add_all(problem, offer(problem, hardware, gpu::Recipe()), programs);
    }
  }
  return programs;
}

TEST(SmallGpuDepthwise, ABiasGradientOverXConforms) {
  check_programs(programs_that_sum_x(kSmallGpus.front()), kSmallGpus.front());
}

TEST(SmallGpuDepthwise, ABiasGradientOverXNeedsTapsThatMeetEachElementOnce) {
  for (const char* layer :
       {"k=1 in=9 out=4 kernel=3 stride=2", "k=1 in=8 out=4 kernel=1 stride=2",
        "k=1 in=8 out=4 kernel=3 stride=2 dilation=2 pad=2", "k=2 in=8 out=8 kernel=3 pad=1"}) {
    const Problem problem = canonical(parse_problem(concat("weight f32 g=4 c=1 bias=x ", layer)));
    const std::string refusal =
        gpu::offer_depthwise_planes(problem, kSmallGpus.front(), gpu::Recipe()).refusal;
    EXPECT_NE(refusal.find("meet each element once"), std::string::npos) << layer;
  }
}

/// Random problems are too narrow for its large tiles, and for sums that go round its ring.
void check_pointwise(std::initializer_list<const char*> passes,
                     std::initializer_list<const char*> layers = {
                         "n=9 c=500 k=250 in=2x20 out=2x20", "n=13 c=376 k=264 in=28 out=28",
                         "n=35 c=130 k=381 in=6 out=6"}) {
  const Hardware& hardware = kSmallGpus.front();
  Programs programs;
  for (const char* pass : passes) {
    for (const char* layer : layers) {
      const Problem problem = canonical(parse_problem(concat(pass, ' ', layer)));
      add_all(problem, gpu::Programs{gpu::offer_pointwise}.on(hardware, problem, gpu::Recipe()),
              programs);
    }
  }
  check_programs(programs, hardware);
}

TEST(SmallGpuPointwise, WideProgramsConform) {
  check_pointwise({"forward bf16 kernel=1 bias=y", "data f16 kernel=1 bias=x",
                   "weight bf16 kernel=1 accumulate"});
}

TEST(SmallGpuPointwise, InputsOfTheEpilogueConform) {
  check_pointwise({"forward f16 kernel=1 bias=y residual=first activation=relu",
                   "data bf16 kernel=1 accumulate"});
}

TEST(SmallGpuPointwise, OddPlanesConform) {
  check_pointwise({"forward bf16 kernel=1 bias=y", "data f16 kernel=1 accumulate"},
                  {"n=7 c=264 k=200 in=7x7 out=7x7", "n=2 c=70 k=131 in=301 out=301"});
  check_pointwise({"forward f16 kernel=1", "data bf16 kernel=1"}, {"n=9 c=131 k=140 in=40 out=40"});
}

TEST(SmallGpuPointwise, StridedDataPassesConform) {
  check_pointwise({"data bf16 kernel=1 stride=2"},
                  {"n=5 c=136 k=72 in=12x24 out=6x12", "n=7 c=70 k=64 in=14x14 out=7x7",
                   "n=3 c=40 k=24 in=300 out=150"});
}

TEST(SmallGpuPointwise, PatchesConform) {
  check_pointwise({"forward bf16 bias=y", "weight f16"},
                  {"n=9 c=3 k=136 in=40x48 out=5x6 kernel=8 stride=8",
                   "n=11 c=5 k=72 in=20x44 out=6x7 kernel=3x6 stride=3x6"});
}

TEST(SmallGpuPointwise, Tf32WeightPassesConform) {
  check_pointwise({"weight f32 kernel=1"},
                  {"n=13 c=376 k=264 in=28 out=28", "n=35 c=130 k=381 in=6 out=6",
                   "n=7 c=264 k=72 in=7x7 out=7x7", "n=1 c=16 k=24 in=20 out=20"});
}

TEST(SmallGpuPointwise, Tf32ForwardAndDataPassesConform) {
  check_pointwise({"forward f32 kernel=1 bias=y", "data f32 kernel=1 accumulate"},
                  {"n=13 c=376 k=264 in=28 out=28", "n=35 c=130 k=381 in=6 out=6",
                   "n=7 c=263 k=75 in=7x7 out=7x7"});
  check_pointwise(
      {"forward f32 kernel=1 bias=y residual=first activation=relu", "data f32 kernel=1 bias=x"},
      {"n=9 c=70 k=250 in=2x20 out=2x20"});
}

TEST(SmallGpuPointwise, Tf32StridedDataPassesConform) {
  check_pointwise({"data f32 kernel=1 stride=2", "data f32 kernel=1 stride=2 accumulate"},
                  {"n=5 c=136 k=72 in=12x24 out=6x12", "n=7 c=70 k=64 in=14x14 out=7x7",
                   "n=3 c=40 k=24 in=300 out=150"});
}

TEST(SmallGpuPointwise, Tf32PatchesConform) {
  check_pointwise({"forward f32 bias=y", "weight f32 accumulate"},
                  {"n=9 c=3 k=136 in=40x48 out=5x6 kernel=8 stride=8",
                   "n=11 c=5 k=72 in=20x44 out=6x7 kernel=3x6 stride=3x6",
                   "n=6 c=6 k=40 in=21x26 out=7x8 kernel=3 stride=3"});
}

/// With one multiprocessor, a block has several jobs in a row even on a small layer.
TEST(SmallGpuPointwise, EveryTf32TileConforms) {
  Hardware hardware = kSmallGpus.front();
  hardware.multiprocessors = 1;
  const Problem problem =
      canonical(parse_problem("forward f32 n=11 c=200 k=270 in=6x6 out=6x6 kernel=1 bias=y"));
  Programs programs;
  for (const char* tile :
       {"128x64", "128x128", "128x192", "128x256", "192x64", "192x128", "192x192", "192x256"}) {
    const std::string recipe = concat("tile=", tile);
    add_all(problem, gpu::offer_pointwise(problem, hardware, gpu::Recipe(recipe)), programs);
  }
  check_programs(programs, hardware);
}

/// Few random problems give a block several tiles, with boundaries among them.
TEST(SmallGpuCausal, LongSequencesConform) {
  Programs programs;
  for (const char* text : {
           "backward bf16 g=40 in=1803 out=1803 kernel=32 pad=31 x=last y=last dx=last dw=first "
           "db=first bias=y activation=silu segments=5 history=last dhistory=last",
           "backward f16 g=8 in=3208 out=3208 kernel=4 pad=3 x=last y=last dx=last dw=first "
           "activation=relu segments=9 history=first",
           "backward f16 g=8 in=3208 out=3208 kernel=9 pad=8 x=last y=first dx=last db=first "
           "activation=silu segments=7",
           "backward bf16 n=2 g=8 in=900 out=900 kernel=128 pad=127 x=last y=last dx=last "
           "dw=first activation=relu",
           "forward bf16 n=3 g=16 in=1500 out=1500 kernel=4 pad=3 x=last y=last bias=y "
           "activation=silu history=last",
           "backward bf16 g=5 in=2603 out=2603 kernel=4 pad=3 x=0,2608,1 y=0,2608,1 dx=0,2608,1 "
           "dw=first "
           "activation=relu segments=20 history=first",
           "data f16 g=5 in=2600 out=2600 kernel=17 pad=16 segments=4",
           "weight bf16 n=3 g=5 in=1403 out=1403 kernel=3 pad=2 bias=y history=first",
       }) {
    const Problem problem = canonical(parse_problem(text));
    add_all(problem, {causal_programs(problem)}, programs);
  }
  check_programs(programs, kSmallGpus.front());
}

INSTANTIATE_TEST_SUITE_P(Programs, SmallGpu, ::testing::ValuesIn(kSmallGpus),
                         [](const auto& test) { return concat("sm_", test.param.capability); });

std::string merged(std::string_view text) {
  return to_string(canonical(gpu::with_merged_axes(canonical(parse_problem(text)))));
}

TEST(MergedAxes, MakePatchesAndPointwiseLayersPlainProducts) {
  const auto plain = [](std::string_view text) {
    return to_string(canonical(parse_problem(text)));
  };
  EXPECT_EQ(merged("forward bf16 n=5 c=3 k=8 in=2x4x4 out=1x1x1 kernel=2x4x4"),
            plain("forward bf16 c=96 k=8 in=5 out=5 kernel=1 x=last y=last"));
  EXPECT_EQ(merged("data f16 n=2 c=3 k=8 in=5x7 out=5x7 kernel=1"),
            plain("data f16 n=2 c=3 k=8 in=35 out=35 kernel=1"));
}

TEST(MergedAxes, KeepTheSums) {
  std::mt19937_64 engine(4);
  int changed = 0;
  for (int draw = 0; draw < 500; ++draw) {
    Problem problem = random_problem(engine);
    problem.dtype = DType::f64;
    problem.bias = Bias::none;
    if (is_empty(problem) || gpu::with_merged_axes(problem) == problem) continue;
    ++changed;

    const auto result = [&](const Problem& stated) {
      return integers_after(problem, std::bind_front(cpu::reference, stated));
    };
    EXPECT_TRUE(result(gpu::with_merged_axes(problem)) == result(problem)) << to_string(problem);
  }
  EXPECT_GT(changed, 0);
}

}  // namespace
}  // namespace faltung::testing
