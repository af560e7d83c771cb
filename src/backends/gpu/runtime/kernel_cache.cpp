#include "backends/gpu/runtime/kernel_cache.hpp"

#include "faltung/cache.hpp"
#include "support/text.hpp"

namespace faltung::gpu {
namespace {

constexpr std::uintmax_t kDiskLimit = 1 << 30;

}  // namespace

KernelCache::KernelCache(const std::filesystem::path& folder)
    : disk_(folder.empty() ? folder : folder / "kernels", kDiskLimit, DiskCache::Contents::code) {}

KernelCache& KernelCache::global() {
  static auto* const cache = new KernelCache(cache_folder());
  return *cache;
}

std::string KernelCache::code(const KernelSource& source, const Target& target) {
  const auto& [compiler, architecture] = target;
  const std::string key =
      digest(concat(compiler->fingerprint(), architecture, '\n', source.name, '\n', source.text));
  // The checksum covers the key, so a sound file under the wrong name fails too.
  const auto header = [&](const std::string& code) {
    return concat("faltung kernel 1 ", digest(key + code), '\n');
  };

  if (const auto stored = disk_.read(key)) {
    std::string code = stored->substr(stored->find('\n') + 1);
    if (*stored == header(code) + code) return code;
  }
  std::string code = compiler->compile(source, architecture);
  disk_.write(key, header(code) + code);
  return code;
}

}  // namespace faltung::gpu
