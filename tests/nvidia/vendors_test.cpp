// Which of the vendors' kernels get to run, by the version and the GPU.
#include <cudnn_graph.h>

#include "fixture.hpp"
#include "harness/environment.hpp"
#include "planner/offers/offers.hpp"
#include "support/text.hpp"

namespace faltung::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using Numbers = std::vector<int>;

constexpr int kTensorCores = CUDNN_NUMERICAL_NOTE_TENSOR_CORE;
constexpr int kVaries = CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC;
constexpr const char* kImage = " n=2 c=8 k=8 in=8x8 out=6x6 kernel=3";
constexpr const char* kVolume = " n=2 c=8 k=8 in=4x4x4 out=2x2x2 kernel=3";

Numbers offered(const std::string& problem, int gpu = 0, const Policy& policy = {},
                const std::string& wanted_recipe = "") {
  const std::vector solvers{solver_named("cuda.cudnn")};
  Numbers numbers;
  for (const Candidate& candidate : ranked(gather_offers(
           solvers, parse_problem(problem), Device::cuda(gpu), policy, {wanted_recipe}))) {
    numbers.push_back(std::stoi(candidate.recipe.substr(candidate.recipe.find('=') + 1)));
  }
  std::ranges::sort(numbers);
  return numbers;
}

TEST_F(Nvidia, CudnnsEnginesAreTimedOnlyWhereTheyHaveBeenChecked) {
  install({.gpus = {kH100, kRtx3090}, .engines = {{1}, {2}, {3}}});
  const auto run_in_tuning = [](int gpu, std::size_t version) {
    stub::machine().cudnn_version = version;
    stub::machine().engines_run.clear();
    Planner planner(with_right_results({solver_named("cuda.cudnn")}));
    const Problem problem = parse_problem(concat("forward f32", kImage));
    std::vector<float> x(1024), w(1024), y(1024);
    planner.plan(problem, Device::cuda(gpu))->run({x.data(), w.data(), y.data()});
    return stub::machine().engines_run;
  };
  EXPECT_THAT(run_in_tuning(0, 91900), ElementsAre(1, 2, 3));
  EXPECT_THAT(run_in_tuning(0, 91400), ElementsAre(1, 2, 3));
  EXPECT_THAT(run_in_tuning(0, 91701), ElementsAre(1));
  EXPECT_THAT(run_in_tuning(0, 92400), ElementsAre(1));
  EXPECT_THAT(run_in_tuning(1, 91900), ElementsAre(1));
  // Nor does a recipe that won at another size get round that.
  EXPECT_THAT(offered(concat("forward f32", kImage), 1, {}, "engine=3"), ElementsAre(1));
  EXPECT_THAT(offered("forward f16 c=8 k=8 in=8 out=8 kernel=3 pad=2", 1), IsEmpty());
}

TEST_F(Nvidia, AStopgapIsCudnnsFirstChoiceAndNoGraphCapturesOne) {
  install({.gpus = {kH100}, .engines = {{1}, {2}}});
  Planner planner(with_right_results(solvers_like({"cuda.cudnn", "cuda.tiled", "cuda.empty"})));
  const Problem problem =
      parse_problem(concat("forward f32", kImage, " x=last w=last y=last bias=y"));
  const Policy policy{.search = Search::background};
  const auto stopgap = planner.plan(problem, kDevice, policy);
  EXPECT_TRUE(stopgap->is_stopgap());
  EXPECT_EQ(stopgap->recipe(), "bias(cuda.cudnn[engine=1])");
  EXPECT_EQ(stub::machine().launches, 0);

  const Context capturing{.stream = stub::capturing_stream()};
  EXPECT_FALSE(planner.plan(problem, kDevice, policy, capturing)->is_stopgap());
  EXPECT_THAT(stub::machine().engines_run, ElementsAre(1, 2));
  EXPECT_TRUE(stopgap->is_outdated());
}

TEST_F(Nvidia, WithoutAVendorTheStopgapIsTheKernelThatAllProblemsShare) {
  install({{kH100}});
  const Problem problem = parse_problem(concat("forward f16", kImage));
  const auto stopgap =
      Planner(own_solvers()).plan(problem, kDevice, {.search = Search::background});
  EXPECT_EQ(stopgap->recipe(), "cuda.direct");
}

TEST_F(Nvidia, AnotherSizeRunsTheWinnersKernelUntilItsOwnSearchHasEnded) {
  install({{kH100}});
  const auto at = [](const char* size) {
    return parse_problem(concat(
        "forward f16 n=2 c=16 k=16 kernel=3 pad=1 x=last w=last y=last in=", size, " out=", size));
  };
  Planner planner(with_right_results(solvers_like({"cuda.wgmma", "cuda.direct"})));
  const Policy policy{.search = Search::background, .solvers = "cuda.wgmma"};
  planner.plan(at("30x8"), kDevice, policy, {.stream = stub::capturing_stream()});
  const std::string winner = planner.plan(at("30x8"), kDevice, policy)->recipe();

  const auto stopgap = planner.plan(at("7x37"), kDevice, policy);
  EXPECT_TRUE(stopgap->is_stopgap());
  EXPECT_EQ(stopgap->recipe(), winner);
  planner.finish_tuning(kDevice);
  EXPECT_NE(planner.plan(at("7x37"), kDevice, policy)->recipe(), winner);
}

TEST_F(Nvidia, NoEngineThatCompilesIsOffered) {
  install({.gpus = {kH100, kRtx3090}, .engines = {{.number = 1, .compiles = true}, {2}}});
  for (const int gpu : {0, 1})
    EXPECT_THAT(offered(concat("forward f32", kImage), gpu), ElementsAre(2));
}

TEST_F(Nvidia, EachPolicyGetsTheFirstEngineThatItAllows) {
  install({.gpus = {kRtx3090},
           .engines = {{1, {}, CUDNN_STATUS_NOT_SUPPORTED},
                       {2, {CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS}},
                       {3, {kTensorCores}},
                       {4, {kTensorCores, kVaries}},
                       {6, {kVaries}},
                       {7, {kVaries}}},
           .fallback_engines = {{8}, {9}}});
  EXPECT_THAT(offered(concat("weight f16", kImage)), ElementsAre(3));
  EXPECT_THAT(offered(concat("weight f32", kImage)), ElementsAre(6));
  EXPECT_THAT(offered(concat("weight f32", kImage), 0, {.math = {.tf32 = true}}), ElementsAre(3));
  EXPECT_THAT(offered(concat("weight f32", kImage), 0, {.deterministic = true}), ElementsAre(8));
}

TEST_F(Nvidia, CudnnsTransformsAreOptInAndLeaveAnEngine) {
  install({.gpus = {kH100, kRtx3090},
           .engines = {{1, {CUDNN_NUMERICAL_NOTE_WINOGRAD}},
                       {2, {CUDNN_NUMERICAL_NOTE_FFT}},
                       {3, {CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_4x4}},
                       {4, {CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_6x6}},
                       {17}},
           .fallback_engines = {{0}}});
  const std::string problem = concat("weight f32", kImage);
  for (const int gpu : {0, 1}) EXPECT_THAT(offered(problem, gpu), ElementsAre(0));
  EXPECT_THAT(offered(problem, 0, {.math = {.transforms = true}}), ElementsAre(0, 1, 2, 3));
}

TEST_F(Nvidia, AnEngineThatPyTorchBarsIsPassedOverThereAlone) {
  install({{kH100, kRtx5090}});
  const auto takes = [](int engine, const std::string& problem, std::size_t version, int gpu) {
    stub::machine().cudnn_version = version;
    stub::machine().engines = {{engine}, {99}};
    return offered(problem, gpu).front() == engine;
  };
  for (const auto& [pass, engine] : {std::pair("forward", 58), {"data", 63}, {"weight", 63}}) {
    const std::string problem = concat(pass, " bf16", kImage);
    EXPECT_FALSE(takes(engine, problem, 92300, 1)) << pass;
    EXPECT_FALSE(takes(engine, problem, 93000, 1)) << pass;
    EXPECT_TRUE(takes(engine, problem, 92200, 1)) << pass;
    EXPECT_TRUE(takes(engine, problem, 92300, 0)) << pass;
  }
  for (const int gpu : {0, 1}) {
    EXPECT_FALSE(takes(23, concat("forward f16", kVolume), 91400, gpu));
    EXPECT_TRUE(takes(23, concat("forward f16", kVolume), 91500, gpu));
    EXPECT_FALSE(takes(23, concat("data f16", kVolume), 91900, gpu));
    EXPECT_TRUE(takes(23, concat("data f16", kImage), 91900, gpu));
    EXPECT_FALSE(takes(5, concat("forward f32", kImage), 92301, gpu));
    EXPECT_TRUE(takes(5, concat("forward f32", kImage), 92400, gpu));
  }
  // A stored recipe that names one is not followed either.
  stub::machine().cudnn_version = 91900;
  stub::machine().engines = {{99}};
  EXPECT_THAT(offered(concat("data f16", kVolume), 0, {}, "engine=23"), ElementsAre(99));
}

TEST_F(Nvidia, CudnnsFailuresKeepTheirKind) {
  install({{kT4}});
  const auto ask = [] {
    solver_named("cuda.cudnn").offer({parse_problem(concat("forward f16", kImage)), kDevice});
  };
  stub::Machine& machine = stub::machine();
  machine.cudnn_create_status = CUDNN_STATUS_NOT_SUPPORTED_ARCH_MISMATCH;
  EXPECT_THROW(ask(), UnsupportedError);
  machine.cudnn_create_status = CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED;
  EXPECT_THROW(ask(), OutOfMemoryError);
  machine.cudnn_create_status = CUDNN_STATUS_SUCCESS;
  EXPECT_NO_THROW(ask());
  machine.cudnn_graph_status = CUDNN_STATUS_NOT_SUPPORTED_SHAPE;
  EXPECT_THROW(ask(), UnsupportedError);
  machine.cudnn_graph_status = CUDNN_STATUS_INTERNAL_ERROR;
  EXPECT_THAT(ask, throws_a_fault());
}

TEST_F(Nvidia, ACublasLtWithIllegalAccessesDeclines) {
  install({{kRtx5090}});
  load(NVIDIA_FOLDER "/cu13/lib/libcublasLt.so.13");
  const Problem problem =
      parse_problem("forward f16 n=8 c=64 k=64 in=16 out=16 kernel=1 x=last y=last");
  EXPECT_THAT(solver_named("cuda.cublaslt").offer({problem, kDevice}).refusal,
              HasSubstr("illegal accesses"));
}

TEST_F(Nvidia, CublasLtTakesF32OnlyAsTf32) {
  install({{kH100}});
  // This is no matrix product, which cuBLASLt says last before it would need a real GPU.
  Request request{parse_problem("forward f32 n=8 c=64 k=64 in=16 out=14 kernel=3"), kDevice};
  EXPECT_THAT(solver_named("cuda.cublaslt").offer(request).refusal, HasSubstr("matrix product"));
  request.allows = [](const Traits& traits) { return !traits.tf32; };
  EXPECT_THAT(solver_named("cuda.cublaslt").offer(request).refusal, HasSubstr("only as TF32"));
}

}  // namespace
}  // namespace faltung::testing
