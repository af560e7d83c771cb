// The Metal solvers' conformance test. The text that ships is compiled by shader.py, with
// AddressSanitizer, and executed in the runner.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <map>

#include "backends/metal/metal.hpp"
#include "harness/conformance.hpp"
#include "harness/environment.hpp"
#include "harness/problems.hpp"
#include "harness/scratch_folder.hpp"
#include "planner/offers/offers.hpp"
#include "runner.h"
#include "support/text.hpp"

namespace faltung::testing {
namespace {

class RunnerHost final : public metal::Host {
 public:
  int64_t allocate(std::size_t bytes) override {
    buffers_[++count_].assign(bytes, std::byte{0xff});
    return count_;
  }
  void release(int64_t buffer) noexcept override { buffers_.erase(buffer); }
  void upload(int64_t buffer, int64_t offset, std::span<const std::byte> bytes) override {
    std::memcpy(&buffers_.at(buffer).at(offset), bytes.data(), bytes.size());
  }
  void download(int64_t buffer, int64_t offset, std::span<std::byte> bytes) override {
    std::memcpy(bytes.data(), &buffers_.at(buffer).at(offset), bytes.size());
  }
  void wait() override {}

  void launch(const Launch& launch) override {
    std::vector<void*> arguments;
    arguments.reserve(launch.buffers.size() + 1);
    for (const int64_t buffer : launch.buffers)
      arguments.push_back(buffer == 0 ? nullptr : buffers_.at(buffer).data());
    arguments.push_back(const_cast<int64_t*>(launch.parameters.data()));
    const auto kernel = reinterpret_cast<void (*)(void**)>(
        dlsym(library(launch.dtype), ("launch_" + launch.kernel).c_str()));
    ASSERT_NE(kernel, nullptr) << launch.kernel;
    ASSERT_GT(launch.threads, 0);
    // Apple's GPUs have SIMD groups of 32, and the AMD ones in older Macs of 64.
    const runner_grid grid{static_cast<unsigned>(launch.threads / launch.group_size),
                           static_cast<unsigned>(launch.group_size),
                           launch.dtype == DType::f16 ? 64U : 32U};
    EXPECT_EQ(runner_launch(kernel, arguments.data(), grid, nullptr), 0)
        << launch.kernel << " left a barrier out";
  }

 private:
  void* library(DType dtype) {
    void*& loaded = libraries_[dtype];
    if (loaded != nullptr) return loaded;
    const ScratchFolder folder;
    const auto source = folder.path() / "kernels.metal";
    const auto code = folder.path() / concat(to_string(dtype), ".so");
    std::ofstream(source) << metal::source(dtype);
    const std::string command = concat(std::filesystem::path(FALTUNG_PYTHON), ' ',
                                       std::filesystem::path(FALTUNG_SHADER_SCRIPT), ' ', source,
                                       ' ', code, " -fsanitize=address");
    // NOLINTNEXTLINE(bugprone-command-processor)
    if (std::system(command.c_str()) != 0) throw Error("the kernels do not compile");
    loaded = dlopen(code.c_str(), RTLD_NOW);
    if (loaded == nullptr) throw Error(dlerror());
    return loaded;
  }

  std::map<int64_t, std::vector<std::byte>> buffers_;
  std::map<DType, void*> libraries_;
  int64_t count_ = 0;
};

class Metal : public ::testing::TestWithParam<const char*> {
 protected:
  static void SetUpTestSuite() {
    setenv("FALTUNG_METAL", "1", 1);
    setenv("FALTUNG_TEST_GUARD", "0", 1);  // AddressSanitizer's red zones take their place.
    setenv("FALTUNG_TEST_THREADS", "1", 1);
    setenv("FALTUNG_TEST_SAMPLES", "2", /*overwrite=*/0);
    metal::attach(std::make_unique<RunnerHost>(), "the runner");
  }

  /// Those that copy no tensor, unless the problem has a feature that needs a copy.
  static int check(const Problem& problem, std::string_view recipe = "") {
    auto candidates = ranked(Planner().explain(problem, Device::metal()));
    std::erase_if(candidates, [&](const Candidate& each) {
      return each.recipe.find("relayout") != std::string::npos ||
             each.recipe.find(recipe) == std::string::npos ||
             (each.recipe.starts_with("bias") && problem.pass != Pass::weight);
    });
    return check_candidates(problem, Device::metal(), candidates);
  }
};

TEST_P(Metal, ConformsOnRandomProblems) {
  const std::vector<Solver> all = default_solvers();
  const Solver& solver = *std::ranges::find(all, GetParam(), &Solver::name);
  EXPECT_GT(check_solver(solver, Device::metal(), 10 * samples(), setting("FALTUNG_TEST_SEED", 2),
                         kSmallSize),
            0);
}

INSTANTIATE_TEST_SUITE_P(Solvers, Metal,
                         ::testing::Values("metal.direct", "metal.tiled", "metal.depthwise",
                                           "metal.empty"),
                         [](const auto& test) {
                           return std::string(test.param).substr(sizeof("metal"));
                         });

TEST_F(Metal, ConformsOnEdgeCases) {
  for (Problem problem : edge_cases()) {
    if (problem.dtype == DType::f64) problem.dtype = DType::f32;
    // The general kernel has a threadgroup for each weight, which takes minutes on fibres.
    const bool has_many = problem.pass == Pass::weight &&
                          problem.in_channels * problem.out_channels * taps(problem) > 5000;
    EXPECT_GT(check(problem, has_many ? "metal.tiled" : ""), 0) << to_string(problem);
  }
}

TEST_F(Metal, TakesLongAxesAndSplitsLongSums) {
  for (const char* text :
       {"forward f32 in=70001 out=70000 kernel=2", "data bf16 g=66000 in=2 out=1 kernel=2"}) {
    EXPECT_EQ(check(parse_problem(text), "metal."), 2) << text;
  }
  for (const char* text : {"weight f16 n=2 g=3 in=1200 out=1191 kernel=10 x=last y=last bias=y",
                           "weight f32 c=16 in=2100 out=2100 kernel=1 accumulate"}) {
    EXPECT_EQ(check(parse_problem(text), "splits="), 2) << text;
  }
}

TEST_F(Metal, TakesPaddingModesFromTheAdapter) {
  for (const char* pass : {"forward", "data", "weight"}) {
    EXPECT_GT(
        check(parse_problem(concat(
            pass, " f32 n=2 c=2 k=3 in=5x4 out=5x4 kernel=3 pad=1 padding_mode=reflect,circular"))),
        0);
  }
}

}  // namespace
}  // namespace faltung::testing
