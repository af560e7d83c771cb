#include "backends/gpu/runtime/kernel_cache.hpp"

#include "faltung/cache.hpp"
#include "support/log.hpp"
#include "support/stopwatch.hpp"
#include "support/text.hpp"

namespace faltung::gpu {
namespace {

constexpr std::uintmax_t kDiskLimit = 1 << 30;

std::string key_of(const KernelSource& source, const Target& target) {
  const auto& [compiler, architecture] = target;
  return digest(
      concat(compiler->fingerprint(), architecture, '\n', source.name, '\n', source.text));
}

}  // namespace

KernelCache::KernelCache(const std::filesystem::path& folder)
    : disk_(folder.empty() ? folder : folder / "kernels", kDiskLimit, DiskCache::Contents::code) {}

KernelCache& KernelCache::global() {
  static auto* const cache = new KernelCache(cache_folder());
  return *cache;
}

bool KernelCache::has(const KernelSource& source, const Target& target) const {
  return disk_.read(key_of(source, target)).has_value();
}

std::string KernelCache::code(const KernelSource& source, const Target& target) {
  const std::string key = key_of(source, target);
  // The checksum covers the key, so a sound file under the wrong name fails too.
  const auto header = [&](const std::string& code) {
    return concat("faltung kernel 1 ", digest(key + code), '\n');
  };

  if (const auto stored = disk_.read(key)) {
    std::string code = stored->substr(stored->find('\n') + 1);
    if (*stored == header(code) + code) return code;
  }
  const Stopwatch stopwatch;
  std::string code = target.compiler->compile(source, target.architecture);
  log(concat("#   compiled ", source.name, " in ", 1e3 * stopwatch.seconds(), " ms"));
  disk_.write(key, header(code) + code);
  return code;
}

}  // namespace faltung::gpu
