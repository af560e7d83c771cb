#include "core/disk_cache.hpp"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <random>
#include <system_error>

#include "core/log.hpp"
#include "core/text.hpp"
#include "faltung/planner.hpp"

namespace faltung {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kHexDigits = "0123456789abcdef";
constexpr std::size_t kDigestLength = 32;
constexpr std::uintmax_t kLargestFile = 64 << 20;
constexpr std::uintmax_t kDiskBlock = 4096;
/// Trimming reads the whole folder, so it is done only after this part of the limit was written,
/// and leaves that much room.
constexpr std::uintmax_t kSlackDivisor = 8;

std::uintmax_t on_disk(std::uintmax_t bytes) { return (bytes / kDiskBlock + 1) * kDiskBlock; }

bool is_ours(const fs::path& path) {
  const std::string name = path.filename();
  return name.size() >= kDigestLength && name.find_first_not_of(kHexDigits) >= kDigestLength;
}

std::error_code publish(const fs::path& target, std::string_view contents) {
  std::error_code error;
  fs::create_directories(target.parent_path(), error);
  if (error) return error;

  // Random, because processes on different hosts may have the same id.
  std::random_device random;
  const fs::path draft = concat(target.string(), '.', random(), '.', random(), ".part");
  std::ofstream file(draft, std::ios::binary);
  file << contents;
  file.close();
  if (file) {
    fs::rename(draft, target, error);
  } else {
    error = {errno != 0 ? errno : EIO, std::generic_category()};
  }
  if (std::error_code ignored; error) fs::remove(draft, ignored);
  return error;
}

}  // namespace

fs::path cache_folder() {
  if (const char* chosen = std::getenv("FALTUNG_CACHE_DIR")) return chosen;
  const char* xdg = std::getenv("XDG_CACHE_HOME");
  if (xdg != nullptr && *xdg == '/') return fs::path(xdg) / "faltung";
  const char* home = std::getenv("HOME");
  return home != nullptr && *home == '/' ? fs::path(home) / ".cache/faltung" : fs::path();
}

std::string digest(std::string_view bytes) {
  using Wide = __uint128_t;
  constexpr Wide kPrime = Wide{1} << 88 | 0x13b;
  Wide hash = Wide{0x6c62272e07bb0142} << 64 | 0x62b821756295c58d;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * kPrime;

  std::string text(kDigestLength, '0');
  for (auto digit = text.rbegin(); digit != text.rend(); ++digit, hash >>= 4) {
    *digit = kHexDigits[static_cast<std::size_t>(hash & 15)];
  }
  return text;
}

DiskCache::DiskCache(fs::path folder, std::uintmax_t limit)
    : folder_(std::move(folder)), limit_(limit), written_since_trim_(limit) {}

std::optional<std::string> DiskCache::read(const fs::path& name) const {
  if (folder_.empty()) return std::nullopt;
  std::error_code error;
  const std::uintmax_t size = fs::file_size(folder_ / name, error);  // Fails unless it is regular.
  if (error || size > kLargestFile) return std::nullopt;
  std::string contents(size, '\0');
  std::ifstream file(folder_ / name, std::ios::binary);
  if (!file.read(contents.data(), static_cast<std::streamsize>(size))) return std::nullopt;
  return contents;
}

void DiskCache::write(const fs::path& name, std::string_view contents) {
  if (folder_.empty()) return;
  if (const std::error_code error = publish(folder_ / name, contents)) {
    if (warned_.exchange(true)) return;
    warn(concat("cannot write to ", folder_.string(), " (", error.message(),
                "), so later runs will repeat this work. FALTUNG_CACHE_DIR chooses the folder."));
    return;
  }
  written_since_trim_ += on_disk(contents.size());
  if (written_since_trim_ > limit_ / kSlackDivisor) {
    written_since_trim_ = 0;
    trim();
  }
}

std::vector<fs::path> DiskCache::list(const fs::path& subfolder, std::size_t most) const {
  std::vector<fs::path> names;
  if (folder_.empty()) return names;
  std::error_code error;
  for (fs::directory_iterator entry(folder_ / subfolder, error), end;
       !error && entry != end && names.size() < most; entry.increment(error)) {
    names.push_back(subfolder / entry->path().filename());
  }
  return names;
}

void DiskCache::trim() const {
  struct File {
    fs::file_time_type written;
    std::uintmax_t size;
    fs::path path;
  };
  std::vector<File> files;
  std::uintmax_t total = 0;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder_, error), end; !error && entry != end;
       entry.increment(error)) {
    if (!is_ours(entry->path())) {
      entry.disable_recursion_pending();
      continue;
    }
    std::error_code not_a_file;  // A folder, or gone already: others are trimming too.
    const std::uintmax_t size = on_disk(entry->file_size(not_a_file));
    if (not_a_file) continue;
    files.push_back({entry->last_write_time(not_a_file), size, entry->path()});
    total += size;
  }

  std::sort(files.begin(), files.end(),
            [](const File& a, const File& b) { return a.written < b.written; });
  for (const File& file : files) {
    if (total <= limit_ - limit_ / kSlackDivisor) break;
    total -= file.size;
    fs::remove(file.path, error);
    if (const fs::path parent = file.path.parent_path(); parent != folder_) {
      fs::remove(parent, error);  // Only if it is empty.
    }
  }
}

}  // namespace faltung
