// Compiled kernels on disk, so that only the first process pays for the compiler.
#pragma once

#include <filesystem>
#include <string>

#include "backends/gpu/runtime/target.hpp"
#include "support/disk_cache.hpp"

namespace faltung::gpu {

/// Thread-safe.
class KernelCache {
 public:
  /// With an empty `folder`, every kernel is compiled.
  explicit KernelCache(const std::filesystem::path& folder);

  /// The one in cache_folder().
  static KernelCache& global();

  /// Whether `code` would find a file for it.
  [[nodiscard]] bool has(const KernelSource& source, const Target& target) const;
  /// What the target's compiler would return. A stored kernel is used only if its checksum matches,
  /// and no other user could have written it.
  std::string code(const KernelSource& source, const Target& target);

 private:
  DiskCache disk_;
};

}  // namespace faltung::gpu
