// What users stored with an earlier release still counts. The samples are in tests/stores.
#include <gtest/gtest.h>

#include <filesystem>

#include "backends/backend.hpp"
#include "faltung/planner.hpp"
#include "harness/covering_list.hpp"
#include "harness/scratch_folder.hpp"
#include "planner/offers/recipe.hpp"
#include "planner/store/store.hpp"

namespace faltung::testing {
namespace {

std::filesystem::path sample(const char* name) {
  return std::filesystem::path(FALTUNG_STORES) / name;
}

std::vector<TuningRecord> results_in(const std::filesystem::path& folder) {
  std::vector<TuningRecord> results;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    if (!entry.is_regular_file()) continue;
    const std::string text = read_file(entry.path());
    results.push_back(parse_record(text).value());
    EXPECT_EQ(to_string(results.back()), text);
  }
  return results;
}

TEST(ReleasedStores, EveryResultIsFoundWhereItLies) {
  for (const auto& [name, count] : {std::pair("cpu", 3), std::pair("h100", 4)}) {
    const TuningStore store(sample(name), Planner::kDefaultCapacity);
    const std::vector<TuningRecord> results = results_in(sample(name));
    EXPECT_EQ(results.size(), count);
    for (const TuningRecord& result : results) {
      EXPECT_EQ(store.on_disk(result.tuning_key, result.problem, result.search), result);
    }
  }
}

TEST(ReleasedStores, TheCpuResultsServeWithNoTuning) {
  const Context context{.threads = 1};
  const Policy policy{.vendor = false};
  const ScratchFolder folder;
  for (TuningRecord result : results_in(sample("cpu"))) {
    result.tuning_key.device = backend_of(Device::cpu()).description(context);
    TuningStore(folder.path(), Planner::kDefaultCapacity).add(result);
    std::vector<Solver> solvers = default_solvers();
    solvers.push_back(
        {.name = "later", .offer = [](const Request&) { return Offer::decline("no"); }});
    Planner planner(solvers, Planner::kDefaultCapacity, folder.path());
    EXPECT_TRUE(planner.has_stored(result.problem, Device::cpu(), policy, context));
    EXPECT_EQ(planner.plan(result.problem, Device::cpu(), policy, context)->recipe(),
              result.recipe);
  }
}

TEST(ReleasedStores, TheGpuRecipesGiveTheirProgramsBack) {
  int own = 0;
  for (const TuningRecord& result : results_in(sample("h100"))) {
    for (const Solver& solver : gpu::own_solvers(Device::Kind::cuda)) {
      if (solver_chain(result.recipe) != solver.name) continue;
      const std::string options = options_of(result.recipe);
      const auto programs =
          programs_of(solver, result.problem, {.capability = 90}, gpu::Recipe(options));
      ASSERT_EQ(programs.size(), 1) << result.recipe;
      EXPECT_EQ(programs.front().options, options);
      ++own;
    }
  }
  EXPECT_GT(own, 0);
}

}  // namespace
}  // namespace faltung::testing
