// What users stored with an earlier release still counts. The samples are in tests/stores.
#include <gtest/gtest.h>

#include <filesystem>

#include "core/backend.hpp"
#include "faltung/planner.hpp"
#include "plan/store.hpp"
#include "support/scratch_folder.hpp"

namespace faltung::testing {
namespace {

std::filesystem::path sample(const char* name) {
  return std::filesystem::path(FALTUNG_STORES) / name;
}

std::vector<Tuning> results_in(const std::filesystem::path& folder) {
  std::vector<Tuning> results;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    if (!entry.is_regular_file()) continue;
    const std::string text = read_file(entry.path());
    results.push_back(parse_tuning(text).value());
    EXPECT_EQ(to_string(results.back()), text);
  }
  return results;
}

TEST(ReleasedStores, EveryResultIsFoundWhereItLies) {
  for (const auto& [name, count] : {std::pair("cpu", 3), std::pair("h100", 4)}) {
    const TuningStore store(sample(name), Planner::kDefaultCapacity);
    const std::vector<Tuning> results = results_in(sample(name));
    EXPECT_EQ(results.size(), count);
    for (const Tuning& result : results) {
      EXPECT_EQ(store.on_disk(result.setting, result.problem, result.search), result);
    }
  }
}

TEST(ReleasedStores, TheCpuResultsServeWithNoRace) {
  const Context context{.threads = 1};
  const Policy policy{.vendor = false};
  const ScratchFolder folder;
  for (Tuning result : results_in(sample("cpu"))) {
    result.setting.device = backend_of(Device::cpu()).description(context);
    TuningStore(folder.path(), Planner::kDefaultCapacity).add(result);
    Planner planner(default_solvers(), Planner::kDefaultCapacity, folder.path());
    EXPECT_TRUE(planner.has_stored(result.problem, Device::cpu(), policy, context));
    EXPECT_EQ(planner.plan(result.problem, Device::cpu(), policy, context)->recipe(),
              result.recipe);
  }
}

}  // namespace
}  // namespace faltung::testing
