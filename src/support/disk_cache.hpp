// A folder of small files that many processes share, on any file system, with no locks.
//
// A file appears whole, by a rename, or not at all. Nothing here throws or waits: whatever goes
// wrong with the folder, the caller merely finds less in it. It must still check what it reads.
#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

namespace faltung {

/// 128 bits of FNV-1a, as 32 hexadecimal digits. It tells accidents apart, not forgeries.
std::string digest(std::string_view bytes);

/// Makes a folder and those above it, as far as they are missing, with mode 0700.
std::error_code make_private_folders(const std::filesystem::path& folder);

class DiskCache {
 public:
  enum class Contents : std::uint8_t {
    /// Anyone's files are read. A new folder is private, unless the cache was set up for several
    /// users to write to: then the umask decides.
    hints,
    /// Only files that no other user but root could have written are read.
    code,
  };

  /// Past `limit` bytes the oldest files go. With an empty `folder` nothing is kept.
  DiskCache(std::filesystem::path folder, std::uintmax_t limit,
            Contents contents = Contents::hints);

  /// Names are relative, and each of their parts starts with a digest. No other file is removed.
  [[nodiscard]] std::optional<std::string> read(const std::filesystem::path& name) const;
  void write(const std::filesystem::path& name, std::string_view contents);
  /// The names of up to `most` files in a subfolder.
  [[nodiscard]] std::vector<std::filesystem::path> list(const std::filesystem::path& subfolder,
                                                        std::size_t most) const;

 private:
  [[nodiscard]] std::error_code make_folders(const std::filesystem::path& name) const;
  void warn_of(std::string_view obstacle);
  void trim() const;

  std::filesystem::path folder_;
  std::uintmax_t limit_;
  Contents contents_;
  std::atomic<std::uintmax_t> written_since_trim_;
  std::atomic<bool> warned_ = false;
};

}  // namespace faltung
