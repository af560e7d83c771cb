#include "support/disk_cache.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <random>
#include <utility>

#include "faltung/cache.hpp"
#include "support/log.hpp"
#include "support/text.hpp"

namespace faltung {
namespace {

/// Opens a folder without the right to list it.
#ifdef __APPLE__
constexpr int kSearchOnly = O_SEARCH;
#else
constexpr int kSearchOnly = O_PATH;
#endif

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

std::error_code last_error() { return {errno, std::generic_category()}; }

/// An open file or folder, or a failure to open one.
class OpenFile {
 public:
  OpenFile() = default;
  OpenFile(int folder, const fs::path& name, int flags, mode_t mode = 0)
      : descriptor_(openat(folder, name.c_str(), flags | O_CLOEXEC, mode)) {
    if (descriptor_ >= 0) fstat(descriptor_, &status_);
  }
  OpenFile(OpenFile&& other) noexcept { *this = std::move(other); }
  OpenFile& operator=(OpenFile&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    status_ = other.status_;
    return *this;
  }
  ~OpenFile() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  [[nodiscard]] int descriptor() const { return descriptor_; }
  /// All zeros if it could not be opened.
  [[nodiscard]] const struct stat& status() const { return status_; }

 private:
  int descriptor_ = -1;
  struct stat status_{};
};

/// Access control lists cannot grant more than the group's bits show.
bool lets_others_write(const struct stat& status) {
  return (status.st_mode & (S_IWGRP | S_IWOTH)) != 0;
}

bool has_trusted_owner(const struct stat& status) {
  return status.st_uid == geteuid() || status.st_uid == 0;
}

struct Descent {
  OpenFile folder;   ///< Not open if it is missing or exposed.
  fs::path exposed;  ///< The first folder on the way that another user can change.
};

/// Opens each folder from the root down through the one above it, and checks what was opened, so
/// that nothing can be swapped between a check and its use.
Descent descend_to(const fs::path& folder) {
  std::error_code missing;
  const fs::path resolved = fs::canonical(folder, missing);
  OpenFile current;
  fs::path reached;
  for (const fs::path& part : resolved) {
    reached /= part;
    current = OpenFile(current.descriptor(), part, kSearchOnly | O_DIRECTORY | O_NOFOLLOW);
    if (current.descriptor() < 0) return {};
    // In a sticky folder such as /tmp, others can add entries but not replace the next one.
    const bool sticky = (current.status().st_mode & S_ISVTX) != 0 && reached != resolved;
    if (!has_trusted_owner(current.status()) || (lets_others_write(current.status()) && !sticky)) {
      return {.exposed = reached};
    }
  }
  return {.folder = std::move(current)};
}

/// Without O_NONBLOCK, opening a pipe would wait for a writer.
constexpr int kForReading = O_RDONLY | O_NONBLOCK | O_NOCTTY;

OpenFile open_if_trusted(const fs::path& path) {
  OpenFile file(descend_to(path.parent_path()).folder.descriptor(), path.filename(),
                kForReading | O_NOFOLLOW);
  const struct stat& status = file.status();
  if (!has_trusted_owner(status) || lets_others_write(status) || status.st_nlink > 1) return {};
  return file;
}

std::optional<std::string> read_whole(const OpenFile& file) {
  const auto size = static_cast<std::uintmax_t>(file.status().st_size);
  if (!S_ISREG(file.status().st_mode) || size > kLargestFile) return std::nullopt;
  std::string contents(size, '\0');
  for (std::size_t done = 0; done < size;) {
    const ssize_t count = ::read(file.descriptor(), &contents[done], size - done);
    if (count <= 0) return std::nullopt;
    done += count;
  }
  return contents;
}

/// Whatever the umask, only the owner may write to the file.
std::error_code write_new(const fs::path& path, std::string_view contents) {
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
  if (file < 0) return last_error();
  std::error_code error;
  while (!contents.empty() && !error) {
    const ssize_t count = ::write(file, contents.data(), contents.size());
    if (count < 0) error = last_error();
    if (count > 0) contents.remove_prefix(count);
  }
  // A network's file system may report a full disk only now.
  if (close(file) != 0 && !error) error = last_error();
  return error;
}

std::error_code publish(const fs::path& target, std::string_view contents) {
  // Random, because processes on different hosts may have the same id.
  std::random_device random;
  const fs::path draft = concat(target.string(), '.', random(), '.', random(), ".part");
  std::error_code error = write_new(draft, contents);
  if (!error) fs::rename(draft, target, error);
  if (std::error_code ignored; error) fs::remove(draft, ignored);
  return error;
}

std::error_code make_folder(const fs::path& folder, mode_t mode) {
  if (mkdir(folder.c_str(), mode) == 0) return {};
  const std::error_code error = last_error();
  std::error_code ignored;
  return fs::is_directory(folder, ignored) ? std::error_code() : error;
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

std::error_code make_private_folders(const fs::path& folder) {
  fs::path reached;
  for (const fs::path& part : folder) {
    reached /= part;
    if (const std::error_code error = make_folder(reached, S_IRWXU)) return error;
  }
  return {};
}

DiskCache::DiskCache(fs::path folder, std::uintmax_t limit, Contents contents)
    : folder_(std::move(folder)), limit_(limit), contents_(contents), written_since_trim_(limit) {}

std::optional<std::string> DiskCache::read(const fs::path& name) const {
  if (folder_.empty()) return std::nullopt;
  return read_whole(contents_ == Contents::code ? open_if_trusted(folder_ / name)
                                                : OpenFile(AT_FDCWD, folder_ / name, kForReading));
}

std::error_code DiskCache::make_folders(const fs::path& name) const {
  fs::path reached = folder_.parent_path();
  if (const std::error_code error = make_private_folders(reached)) return error;
  for (const fs::path& part : (folder_.filename() / name).parent_path()) {
    const bool shared = contents_ == Contents::hints &&
                        lets_others_write(OpenFile(AT_FDCWD, reached, kSearchOnly).status());
    reached /= part;
    if (const std::error_code error = make_folder(reached, shared ? ACCESSPERMS : S_IRWXU)) {
      return error;
    }
  }
  return {};
}

void DiskCache::warn_of(std::string_view obstacle) {
  if (warned_.exchange(true)) return;
  warn(concat(obstacle,
              ", so later runs will repeat this work. FALTUNG_CACHE_DIR chooses the "
              "folder."));
}

void DiskCache::write(const fs::path& name, std::string_view contents) {
  if (folder_.empty()) return;
  const fs::path target = folder_ / name;
  std::error_code error = make_folders(name);
  if (contents_ == Contents::code) {
    if (const fs::path exposed = descend_to(target.parent_path()).exposed; !exposed.empty()) {
      warn_of(concat("no kernel is kept in ", folder_.string(), ", as another user can write to ",
                     exposed.string()));
      return;
    }
  }
  if (!error) error = publish(target, contents);
  if (error) {
    warn_of(concat("cannot write to ", folder_.string(), " (", error.message(), ')'));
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
