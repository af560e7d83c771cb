// Remembering what won each race, in memory and on disk.
//
// Problems that differ only in batch and spatial size are a family. Each result is one file, and
// each family one folder, so writers never need to merge and a problem's relatives are easy to
// find.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/disk_cache.hpp"
#include "plan/lru_cache.hpp"
#include "plan/tuning.hpp"

namespace faltung {

/// Thread-safe.
class TuningStore {
 public:
  /// With an empty `folder`, only memory is used.
  TuningStore(const std::filesystem::path& folder, std::size_t capacity);

  /// The problem's own result, if it came from a search at least as thorough. Failing that, and
  /// unless the search is exhaustive, that of its nearest relative.
  std::optional<Tuning> find(const Setting& setting, const Problem& problem, Search search);
  /// The problem's own result, if it is in the folder and from a search at least as thorough.
  [[nodiscard]] std::optional<Tuning> on_disk(const Setting& setting, const Problem& problem,
                                              Search search) const;
  void add(const Tuning& tuning);
  /// Forgets what is in memory.
  void clear() { families_.clear(); }

 private:
  [[nodiscard]] std::optional<Tuning> read(const std::filesystem::path& name) const;

  DiskCache disk_;
  LruCache<std::string, std::vector<Tuning>> families_;
};

}  // namespace faltung
