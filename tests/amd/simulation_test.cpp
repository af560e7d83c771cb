// The AMD path against the simulated HIP run-time and MIOpen. Own kernels are compiled and launched
// there but compute nothing, which makes them the wrong plans that the planner has to catch.
#include "simulation.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <cstdlib>

#include "backends/gpu/backend.hpp"
#include "backends/gpu/vendors/miopen/api.hpp"
#include "cli/commands.hpp"
#include "harness/conformance.hpp"
#include "harness/environment.hpp"
#include "harness/problems.hpp"
#include "planner/verify/decode_check.hpp"
#include "planner/verify/reference_check.hpp"

namespace faltung::testing {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using ::testing::SizeIs;
using ::testing::StartsWith;
using ::testing::ThrowsMessage;

/// Not the thread's current one, so that every call has to switch to it.
constexpr Device kDevice = Device::hip(1);

Problem layer(const std::string& more = "") {
  return parse_problem("forward f32 n=3 c=4 k=8 in=9x9 out=9x9 kernel=3 pad=1 " + more);
}

class Amd : public ::testing::Test {
 protected:
  void SetUp() override { setenv("FALTUNG_AMD", "1", 1); }

  void TearDown() override {
    EXPECT_THAT(simulation::take_breaches(), IsEmpty());
    EXPECT_EQ(simulation::live_hip_objects(), 0);
    EXPECT_EQ(simulation::live_miopen_descriptors(), 0);
    EXPECT_EQ(simulation::current_device(), 0);
  }
};

TEST(AmdDeathTest, IsOptInAndSaysSoOnce) {
  const auto child = [] {
    unsetenv("FALTUNG_AMD");
    const bool refused = unavailable(kDevice).find("set FALTUNG_AMD=1") != std::string::npos;
    setenv("FALTUNG_AMD", "1", 1);
    std::_Exit(refused && (unavailable(kDevice) + unavailable(Device::hip(0))).empty() ? 0 : 1);
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // A new process, which has said nothing yet.
  EXPECT_EXIT(child(), ::testing::ExitedWithCode(0), "^[^\n]*never been tested[^\n]*\n$");
}

TEST_F(Amd, TheDeviceIsDescribedAsHipTells) {
  const gpu::Gpu& gpu = gpu::Gpu::at(kDevice);
  EXPECT_EQ(gpu.description({}), "Simulated gfx1100");
  EXPECT_EQ(gpu.hardware().multiprocessors, 304);
  EXPECT_EQ(gpu.hardware().shared_bytes, 64 << 10);
  EXPECT_DOUBLE_EQ(gpu.hardware().clock, 2.1e9);
  EXPECT_DOUBLE_EQ(gpu.hardware().bandwidth, 0.9 * 5.12e12);
  EXPECT_THAT(unavailable(Device::hip(2)), HasSubstr("a GPU index below 2"));
  EXPECT_THROW(Buffer(std::size_t{1} << 40, kDevice, {}), OutOfMemoryError);
  EXPECT_EQ(solver_named("hip.miopen").library(), "MIOpen 3.2.1");
}

TEST_F(Amd, MiopenConformsOnRandomProblems) {
  EXPECT_GT(check_solver(solver_named("hip.miopen"), kDevice, samples(), 2), 2 * samples());
}

TEST_F(Amd, MiopenConformsOnEdgeCases) {
  const Planner planner({solver_named("hip.miopen")});
  int ran = 0;
  for (Problem problem : edge_cases()) {
    problem.bias = Bias::none;
    const Offer offer = planner.explain(problem, kDevice, kAllowAll).front().offer;
    EXPECT_NE(offer.candidates.empty(), offer.refusal.empty());
    ran += check_candidates(canonical(problem), kDevice, offer.candidates);
  }
  EXPECT_GT(ran, 0);
}

TEST_F(Amd, ThePolicyChoosesAmongMiopensSolutions) {
  const auto recipes = [](const Policy& policy) {
    std::vector<std::string> all;
    const auto answers = Planner({solver_named("hip.miopen")}).explain(layer(), kDevice, policy);
    for (const Candidate& each : answers.front().offer.candidates) all.push_back(each.recipe);
    return all;
  };
  EXPECT_EQ(recipes({.math = {.transforms = true}}).size(), 4);
  EXPECT_THAT(recipes({}), AllOf(SizeIs(3), Not(Contains("hip.miopen[solution=37]"))));
  EXPECT_THAT(recipes({.deterministic = true}),
              ElementsAre("hip.miopen[solution=107]", "hip.miopen[solution=11]"));

  Planner planner({solver_named("hip.miopen")});
  EXPECT_EQ(planner.plan(layer(), kDevice, {.max_workspace = 0})->workspace_size(), 0);
}

TEST_F(Amd, TransformsAtTheHeadOfMiopensListLeaveRoomForOthers) {
  const Problem problem = parse_problem("forward f32 c=4 k=8 in=9x9 out=5x5 kernel=5");
  const auto answers = Planner({solver_named("hip.miopen")}).explain(problem, kDevice);
  EXPECT_THAT(answers.front().offer.candidates, SizeIs(3));
}

TEST_F(Amd, MiopenRunsOnTheCallersStream) {
  int stream = 0;
  Planner({solver_named("hip.miopen")}).plan(layer(), kDevice, {}, {.stream = &stream});
  EXPECT_EQ(simulation::latest_miopen_stream(), &stream);
}

TEST_F(Amd, KernelsThatNeedPtxDecline) {
  const Planner planner({solver_named("hip.depthwise_bands")});
  EXPECT_THAT(planner.explain(layer(), kDevice).front().offer.refusal, HasSubstr("PTX"));
}

TEST_F(Amd, APlanThatDiffersFromTheReferenceIsDropped) {
  Solver wanted_recipe = solver_named("hip.direct");
  wanted_recipe.offer = [offer = wanted_recipe.offer](const Request& request) {
    Offer cheap = offer(request);
    for (Candidate& candidate : cheap.candidates) candidate.cost = 0;
    return cheap;
  };
  for (const Device device : {Device::hip(0), Device::hip(1)}) {
    ::testing::internal::CaptureStderr();
    Planner planner({wanted_recipe, solver_named("hip.miopen")});
    EXPECT_THAT(planner.plan(layer(), device, {.search = Search::estimate})->recipe(),
                StartsWith("hip.miopen"));
    EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("dropping hip.direct"));
    EXPECT_THAT([&] { planner.plan(layer("accumulate"), device); },
                ThrowsMessage<Error>(HasSubstr("no plan agrees with the reference")));
  }
}

TEST_F(Amd, NoUncheckedPlanEntersAGraph) {
  const Context capturing{.stream = simulation::capturing_stream()};
  EXPECT_NO_THROW(Planner({solver_named("hip.miopen")}).plan(layer(), kDevice, {}, capturing));
  ::testing::internal::CaptureStderr();
  EXPECT_THAT([&] { Planner({solver_named("hip.direct")}).plan(layer(), kDevice, {}, capturing); },
              ThrowsMessage<Error>(HasSubstr("no plan agrees with the reference")));
  ::testing::internal::GetCapturedStderr();
}

TEST_F(Amd, ADecodingKernelThatDiffersFromTheCpusIsRefused) {
  ::testing::internal::CaptureStderr();
  EXPECT_THROW(check_decoding_kernel(DType::f32, kDevice, {}), UnsupportedError);
  ::testing::internal::GetCapturedStderr();
}

TEST_F(Amd, TheCheckCommandTellsRightFromWrong) {
  const auto failure = [](const char* solvers) {
    return cli::check(layer(), {.device = kDevice, .policy = {.solvers = solvers}}).failure;
  };
  EXPECT_THAT(failure("hip.direct"), HasSubstr("beyond the bound"));
  // Its one failure comes from copies around MIOpen, which are own kernels.
  const cli::Table table = cli::check(layer(), {kDevice, {.solvers = "hip.miopen"}});
  for (const auto& row : table.rows) {
    const bool alone = std::get<std::string>(row.back()).starts_with("hip.miopen");
    EXPECT_EQ(row.front(), cli::Cell(alone ? "ok" : "WRONG"));
  }
  EXPECT_GE(table.rows.size(), 3);
}

TEST_F(Amd, TheSimulationNoticesBreaches) {
  Planner planner({solver_named("hip.miopen")});
  const Candidate candidate = planner.explain(layer(), kDevice).front().offer.candidates.front();
  const Executable executable = *candidate.build();
  const Buffer memory(1 << 16, kDevice, {});
  const Buffer little(executable.workspace_size - 1, kDevice, {});
  void* const data = memory.bytes().data();
  EXPECT_THROW(executable.run({data, data, data}, little.bytes().data(), {}), Error);

  const gpu::miopen::Api& miopen = gpu::miopen::api();
  void* tensor = nullptr;
  miopen.create_tensor(&tensor);
  EXPECT_NE(miopen.destroy_tensor(tensor) + miopen.destroy_tensor(tensor), 0);
  EXPECT_THAT(
      simulation::take_breaches(),
      ElementsAre(HasSubstr("workspace"), AllOf(HasSubstr("live"), HasSubstr("destroyed"))));
}

}  // namespace
}  // namespace faltung::testing
