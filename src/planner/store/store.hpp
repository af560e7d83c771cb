// Remembering the results of tuning, in memory and on disk.
//
// Problems that differ only in batch and spatial size form a shape class. Each result is one file,
// and each class one folder, so writers never need to merge and similar problems are easy to find.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "planner/store/record.hpp"
#include "support/disk_cache.hpp"
#include "support/lru_cache.hpp"

namespace faltung {

/// Thread-safe.
class TuningStore {
 public:
  /// With an empty `folder`, only memory is used.
  TuningStore(const std::filesystem::path& folder, std::size_t capacity);

  /// The problem's own result, if it came from a search at least as thorough. Failing that, and
  /// where the policy borrows, that of the nearest size in its shape class.
  std::optional<TuningRecord> find(const TuningKey& tuning_key, const Problem& problem,
                                   const Policy& policy);
  /// The problem's own result, if it is in the folder and from a search at least as thorough.
  [[nodiscard]] std::optional<TuningRecord> on_disk(const TuningKey& tuning_key,
                                                    const Problem& problem, Search search) const;
  /// The lists of solvers among which the folder's results for a device were raced. The folder is
  /// searched for them once.
  std::vector<std::string> solver_lists(const std::string& device);

  /// `add` also writes to the folder.
  void remember(const TuningRecord& record);
  void add(const TuningRecord& record);
  /// Forgets what is in memory.
  void clear();

 private:
  [[nodiscard]] std::optional<TuningRecord> read(const std::filesystem::path& name) const;

  DiskCache disk_;
  LruCache<std::string, std::vector<TuningRecord>> by_shape_class_;
  LruCache<std::string, std::vector<std::string>> lists_by_device_;
};

}  // namespace faltung
