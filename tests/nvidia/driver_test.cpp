// GPUs that the tests have never run on, behind a stub driver and with the real NVRTC.
#include <cuda.h>

#include <algorithm>
#include <cmath>

#include "backends/backend.hpp"
#include "backends/gpu/backend.hpp"
#include "backends/gpu/runtime/cuda.hpp"
#include "backends/gpu/runtime/library.hpp"
#include "cli/commands.hpp"
#include "fixture.hpp"
#include "harness/covering_list.hpp"
#include "harness/environment.hpp"
#include "harness/problems.hpp"
#include "harness/scratch_folder.hpp"
#include "planner/offers/offers.hpp"
#include "support/text.hpp"

namespace faltung::testing {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsSupersetOf;
using ::testing::Not;
using ::testing::ThrowsMessage;
using ::testing::internal::CaptureStderr;
using ::testing::internal::GetCapturedStderr;

constexpr const char* kSmall = "forward f32 n=2 c=4 k=8 in=9x9 out=9x9 kernel=3 pad=1 bias=y";
const Policy kEstimate{.search = Search::estimate};

/// Builds and launches a problem's likeliest candidate, on memory that nothing touches.
std::string launch_best(const std::vector<Solver>& solvers, const std::string& text) {
  const Problem problem = parse_problem(text);
  const auto candidates =
      ranked(Planner(solvers).explain(problem, kDevice, {.math = {.tf32 = true}}));
  if (candidates.empty()) throw Error("nothing is offered for " + text);
  EXPECT_TRUE(std::isfinite(candidates.front().cost)) << text;
  const Executable executable = candidates.front().build().value();
  const Buffer memory(executable.workspace_size + 1, kDevice, {});
  std::byte* const data = memory.bytes().data();
  const int before = stub::machine().launches;
  executable.run({data, data, data, data}, data, {});
  EXPECT_GT(stub::machine().launches, before) << text;
  return candidates.front().solver;
}

struct Case {
  stub::Gpu gpu;
  int nvrtc;
  const char* architecture;
};

std::string name_of(const ::testing::TestParamInfo<Case>& test) {
  return concat("sm_", test.param.gpu.capability, "_nvrtc_", test.param.nvrtc);
}

// NOLINTNEXTLINE(misc-multiple-inheritance): GoogleTest adds parameters to a fixture in this way.
class OtherGpu : public Nvidia, public ::testing::WithParamInterface<Case> {
 protected:
  void SetUp() override { install({{GetParam().gpu}}, {GetParam().nvrtc}); }
  void TearDown() override {
    EXPECT_THAT(stub::machine().architectures, ElementsAre(GetParam().architecture));
    Nvidia::TearDown();
  }
};

TEST_P(OtherGpu, TakesRealLayers) {
  const std::string last = " x=last w=last y=last";
  std::set<std::string> solvers;
  for (const std::string& layer : std::initializer_list<std::string>{
           // ResNet's stem and one of its blocks, MobileNet's, ConvNeXt's and RepLKNet's depthwise
           // layers, and Mamba's causal one.
           "f32 n=64 c=3 k=64 in=224x224 out=112x112 kernel=7 stride=2 pad=3",
           "f16 n=64 c=128 k=128 in=28x28 out=28x28 kernel=3 pad=1" + last,
           "bf16 n=64 g=144 in=56x56 out=56x56 kernel=3 pad=1" + last,
           "bf16 n=64 g=96 in=112x112 out=56x56 kernel=3 stride=2 pad=1",
           "bf16 n=64 g=96 in=56x56 out=56x56 kernel=7 pad=3" + last,
           "f16 n=32 g=128 in=56x56 out=56x56 kernel=31 pad=15",
           "bf16 n=8 g=1536 in=2048 out=2048 kernel=4 pad=3"}) {
    solvers.insert(launch_best(own_solvers(), "forward " + layer + " bias=y"));
    solvers.insert(launch_best(own_solvers(), "data " + layer));
    solvers.insert(launch_best(own_solvers(), "weight " + layer + " bias=y"));
  }
  EXPECT_THAT(solvers, IsSupersetOf({GetParam().gpu.capability < 80 ? "cuda.tiled" : "cuda.gemm",
                                     "cuda.depthwise_pixels", "cuda.depthwise_planes"}));
}

INSTANTIATE_TEST_SUITE_P(Stub, OtherGpu,
                         ::testing::Values(Case{kV100, 12, "sm_70"}, Case{kT4, 13, "sm_75"},
                                           Case{kRtx3090, 13, "sm_86"}, Case{kB200, 13, "sm_100"},
                                           Case{kRtx5090, 13, "sm_120"}),
                         name_of);

class AnyNvrtc : public OtherGpu {};

/// The whole planner, with its timing and its check, on layers that the reference can afford.
TEST_P(AnyNvrtc, PlansWithoutAWarning) {
  setenv("FALTUNG_QUIET", "1", /*replace=*/1);  // Compiling takes seconds.
  CaptureStderr();
  Planner planner(with_right_results(own_solvers()));
  EXPECT_NO_THROW(planner.plan(parse_problem(kSmall), kDevice));
  for (const char* text : {"weight f16 n=2 c=16 k=16 in=8x8 out=8x8 kernel=3 pad=1 bias=y",
                           "weight bf16 n=0 c=4 k=8 in=9 out=7 kernel=3 bias=y"}) {
    EXPECT_NO_THROW(planner.plan(parse_problem(text), kDevice, kEstimate)) << text;
  }
  // A vendor's kernel needs own ones around it, for the layout and for the bias.
  stub::machine().engines = {{1}};
  EXPECT_NO_THROW(
      EXPECT_THAT(Planner(with_right_results(solvers_like({"cuda.cudnn", "cuda.empty"})))
                      .plan(parse_problem(concat(kSmall, " x=last")), kDevice, kEstimate)
                      ->recipe(),
                  AllOf(HasSubstr("relayout("), HasSubstr("bias("))));
  EXPECT_EQ(GetCapturedStderr(), "");
  EXPECT_FALSE(backend_of(kDevice).is_tested());
}

INSTANTIATE_TEST_SUITE_P(Stub, AnyNvrtc,
                         ::testing::Values(Case{kV100, 12, "sm_70"}, Case{kT4, 13, "sm_75"},
                                           Case{kRtx3090, 13, "sm_86"}, Case{kB200, 13, "sm_100"},
                                           Case{kRtx5090, 13, "sm_120"},
                                           // NVRTC 12.8 is older than these three.
                                           Case{kB300, 12, "sm_100"}, Case{kGb10, 12, "sm_120"},
                                           Case{kThor, 12, "compute_100"}),
                         name_of);

/// The candidates for one sample of several gigabytes, cheapest first.
std::vector<Candidate> huge_weight_pass(const std::string& layer, const Policy& policy = {}) {
  return ranked(
      Planner(own_solvers()).explain(parse_problem("weight bf16 " + layer), kDevice, policy));
}

TEST_F(Nvidia, AHugeSampleIsSummedWholeByATunedKernel) {
  install({{kH100}});
  for (const char* layer : {"c=64 k=128 in=8192x8192 out=4096x4096 kernel=3 stride=2 pad=1",
                            "c=3 k=32 in=512x512x512 out=512x512x512 kernel=3 pad=1"}) {
    const std::vector<Candidate> candidates = huge_weight_pass(layer);
    EXPECT_THAT(candidates.at(0).recipe, ::testing::StartsWith("cuda.gemm[")) << layer;
    for (const Candidate& each : candidates) EXPECT_THAT(each.recipe, Not(HasSubstr("split(")));
  }
}

TEST_F(Nvidia, ASampleBeyondTheTunedKernelsReachesThemInPieces) {
  // The pieces are copied, so their estimate needs the real bandwidth on the stub's narrower bus.
  stub::Gpu gpu = kH100;
  gpu.memory_kilohertz = 26'190'000;
  install({{gpu}});
  const Policy lean{.max_workspace = 1 << 30};
  for (const auto& [layer, policy] : std::initializer_list<std::pair<const char*, Policy>>{
           {"c=3 k=8 in=32768x32768 out=32768x32768 kernel=3 pad=1 bias=y", {}},
           {"g=2 in=1200000000 out=1200000000 kernel=3 pad=1", {}},
           // Whole, its partial sums would not fit.
           {"c=512 k=512 in=128x256x256 out=128x256x256 kernel=3 pad=1", lean}}) {
    const std::vector<Candidate> candidates = huge_weight_pass(layer, policy);
    const auto first = std::ranges::find_if(candidates, [&](const Candidate& each) {
      return each.recipe.starts_with("split(") || each.solver == "cuda.direct";
    });
    ASSERT_NE(first, candidates.end()) << layer;
    EXPECT_NE(first->solver, "cuda.direct") << layer;
  }
}

/// Compiling is what takes the time, and this needs none.
TEST_F(Nvidia, EveryTensorMapKeepsToTheDriversLimits) {
  install({{kH100}});
  gpu::Gpu& gpu = gpu::Gpu::at(kDevice);
  const gpu::Gpu::Scope scope(gpu);
  for (const char* name : {"cuda.wgmma", "cuda.planar"}) {
    const Solver solver = solver_named(name);
    std::mt19937_64 engine(1);
    int maps = 0;
    for (int draw = 0; draw < 1500; ++draw) {
      Problem problem = random_problem(engine);
      if (is_empty(problem)) continue;
      for (const gpu::Program& program :
           programs_of(solver, problem, gpu.hardware(), gpu::Recipe("", /*is_exhaustive=*/true))) {
        for (const gpu::Launch& launch : program.launches) {
          for (const gpu::TensorMapping& mapping : launch.mappings) {
            std::ignore = gpu::cuda_driver().encode(mapping);
            ++maps;
          }
        }
      }
    }
    EXPECT_GT(maps, 300) << name;
  }
}

TEST_F(Nvidia, HopperLaunchesDenseLayersWithTensorMaps) {
  install({{kH100}});
  for (const std::string pass : {"forward", "weight"}) {
    EXPECT_EQ(launch_best(own_solvers(), pass + " f16 n=64 c=128 k=128 in=28x28 out=28x28 kernel=3 "
                                                "pad=1 x=last w=last y=last"),
              "cuda.wgmma");
    launch_best({solver_named("cuda.planar")},
                pass + " f32 n=8 c=128 k=128 in=256x256 out=256x256 kernel=3 pad=1");
  }
}

TEST_F(Nvidia, HopperAloneIsTrustedWithoutACheck) {
  install({{kH100}});
  EXPECT_NO_THROW(Planner(own_solvers()).plan(parse_problem(kSmall), kDevice, kEstimate));
  EXPECT_EQ(stub::machine().launches, 0);
}

TEST_F(Nvidia, KernelsThatComputeNothingAreCaughtWithOneWarning) {
  install({{kRtx3090}});
  CaptureStderr();
  Planner planner(solvers_like({"cuda.direct", "cuda.empty"}));
  for (const char* more : {"", " accumulate", " x=last"}) {
    EXPECT_THAT([&] { planner.plan(parse_problem(concat(kSmall, more)), kDevice); },
                ThrowsMessage<Error>(HasSubstr("reference")));
  }
  const std::string warnings = GetCapturedStderr();
  EXPECT_EQ(std::ranges::count_if(split(warnings, '\n'),
                                  [](auto line) { return line.starts_with("# faltung warning"); }),
            1)
      << warnings;
}

TEST_F(Nvidia, NvrtcIsNoNewerThanTheDriver) {
  install({{kRtx3090}, 12020}, {13, 12});
  launch_best(solvers_like({"cuda.direct"}), kSmall);
  EXPECT_EQ(solvers_like({"cuda.direct"}).front().library(), "NVRTC 12.8");
}

TEST_F(Nvidia, EachGpuGetsAnNvrtcThatKnowsIt) {
  install({{kV100, kB300}}, {13, 12});
  Planner planner(with_right_results(solvers_like({"cuda.direct"})));
  for (const int index : {0, 1}) planner.plan(parse_problem(kSmall), Device::cuda(index));
  EXPECT_THAT(stub::machine().architectures, ElementsAre("sm_103", "sm_70"));
}

void expect_one_refusal(const std::string& reason) {
  CaptureStderr();
  EXPECT_THAT([] { Planner().plan(parse_problem(kSmall), kDevice); },
              ThrowsMessage<UnsupportedError>(AllOf(HasSubstr(reason), Not(HasSubstr("\n")))));
  EXPECT_EQ(GetCapturedStderr(), "");
}

TEST_F(Nvidia, AGpuThatNoNvrtcKnowsIsRefusedAndTheNextIsNot) {
  install({{kK80, kT4}}, {13, 12});
  expect_one_refusal("nothing compiles for sm_37");
  const auto rows = cli::info().rows;
  EXPECT_THAT(rows, Contains(ElementsAre(cli::Cell("device"), cli::Cell("cuda:1"), cli::Cell("yes"),
                                         cli::Cell(kT4.name))));
}

TEST_F(Nvidia, ADriverThatIsTooOldIsRefused) {
  install({{kT4}, 11040}, {13, 12}, STUB_OLD_CUDA);
  expect_one_refusal("the driver is too old");
}

TEST_F(Nvidia, AnNvrtcThatIsTooOldIsRefused) {
  install({{kT4}, 12020}, {});
  load(STUB_OLD_NVRTC);
  expect_one_refusal("NVRTC 12.2 is too old");
}

TEST_F(Nvidia, ADriverThatCannotStartIsRefused) {
  install({.gpus = {kT4}, .init_status = CUDA_ERROR_SYSTEM_DRIVER_MISMATCH});
  expect_one_refusal("CUDA could not start");
}

TEST_F(Nvidia, FunctionsThatADriverLacksAreDoneWithout) {
  install({{kB200}}, {13}, STUB_OLD_CUDA);
  launch_best(own_solvers(), "forward f16 n=8 c=64 k=64 in=14x14 out=14x14 kernel=3 pad=1");
}

TEST_F(Nvidia, AGpuWithoutMemoryPoolsOrAMemoryClockServes) {
  stub::Gpu gpu = kT4;
  gpu.memory_pools = false;
  gpu.memory_kilohertz = 0;
  install({{gpu}});
  launch_best(solvers_like({"cuda.direct"}), kSmall);
  EXPECT_THROW(Buffer(std::size_t{1} << 40, kDevice, {}), OutOfMemoryError);
  EXPECT_THROW(Buffer(64, kDevice, {.stream = stub::capturing_stream()}), UnsupportedError);
}

TEST_F(Nvidia, ALibrarysDigestFollowsItsBuildAndNotItsPlace) {
  const ScratchFolder folder;
  const auto digest_of_copy = [&](const char* library, const char* place) {
    const std::filesystem::path copy = folder.path() / place / "library.so";
    std::filesystem::create_directory(copy.parent_path());
    std::filesystem::copy_file(library, copy);
    return gpu::Library({copy}).build_digest("cuInit");
  };
  const std::string first = digest_of_copy(STUB_CUDA, "first");
  EXPECT_EQ(digest_of_copy(STUB_CUDA, "second"), first);
  EXPECT_NE(digest_of_copy(STUB_OLD_CUDA, "third"), first);
}

TEST_F(Nvidia, TheDriversFailuresKeepTheirKind) {
  install({{kRtx3090}});
  const auto launch = [](const char* dtype) {
    return [=] {
      launch_best(solvers_like({"cuda.direct"}), concat("data ", dtype, " in=4 out=4 kernel=1"));
    };
  };
  stub::Machine& machine = stub::machine();
  machine.load_status = CUDA_ERROR_JIT_COMPILATION_DISABLED;
  EXPECT_THROW(launch("f16")(), UnsupportedError);
  machine.load_status = CUDA_ERROR_INVALID_IMAGE;
  EXPECT_THAT(launch("f64"), throws_a_fault());
  machine.load_status = CUDA_ERROR_OUT_OF_MEMORY;
  EXPECT_THROW(launch("f32")(), OutOfMemoryError);
  machine.load_status = CUDA_SUCCESS;
  EXPECT_NO_THROW(launch("f32")());  // Running out of memory is not remembered.
  machine.launch_status = CUDA_ERROR_OUT_OF_MEMORY;
  EXPECT_THAT(launch("f32"), throws_a_fault());
}

TEST_F(Nvidia, AForkedChildIsRefusedTheGpu) {
  install({{kH100}});
  backend_of(kDevice);
  const auto child = [] {
    try {
      backend_of(kDevice);
    } catch (const UnsupportedError&) {
      std::_Exit(0);
    }
  };
  GTEST_FLAG_SET(death_test_style, "fast");  // A plain fork.
  EXPECT_EXIT(child(), ::testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace faltung::testing
