#include "support/disk_cache.hpp"

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <fstream>
#include <thread>

#include "backends/gpu/runtime/kernel_cache.hpp"
#include "harness/environment.hpp"
#include "harness/scratch_folder.hpp"

namespace faltung::testing {
namespace {

namespace fs = std::filesystem;

TEST(DiskCache, DigestIsFnv1a) {
  EXPECT_EQ(digest(""), "6c62272e07bb014262b821756295c58d");
  EXPECT_EQ(digest("a"), "d228cb696f1a8caf78912b704e4a8964");
}

TEST(DiskCache, MakesItsFolderAndReadsBackAnyBytes) {
  const ScratchFolder folder;
  DiskCache cache(folder.path() / "not/yet/there", 1 << 20);
  const fs::path name = fs::path(digest("folder")) / digest("file");
  EXPECT_EQ(cache.read(name), std::nullopt);
  const std::string bytes("\0\r\n\xff", 4);
  cache.write(name, bytes);
  EXPECT_EQ(cache.read(name), bytes);
  EXPECT_EQ(cache.read(digest("folder")), std::nullopt);
  EXPECT_EQ(cache.list(digest("folder"), 9), std::vector{name});
}

TEST(DiskCache, KeepsToItsLimitByDroppingItsOwnOldestFiles) {
  const ScratchFolder folder;
  const auto long_ago = fs::file_time_type::clock::now() - std::chrono::hours(1000);
  const fs::path foreign = folder.path() / "notes.txt";
  std::ofstream(foreign) << "mine";
  fs::last_write_time(foreign, long_ago);

  DiskCache cache(folder.path(), 32 * 4096);
  for (int i = 0; i < 100; ++i) {
    cache.write(digest(concat(i)), "fills one block");
    fs::last_write_time(folder.path() / digest(concat(i)), long_ago + std::chrono::hours(i + 1));
    ASSERT_LE(folder.files().size(), 32 + 1);
  }
  EXPECT_TRUE(fs::exists(foreign));
  for (int i = 80; i < 100; ++i) EXPECT_TRUE(cache.read(digest(concat(i)))) << i;
}

TEST(DiskCache, ReadersSeeOnlyWholeFilesWhileOthersWrite) {
  const ScratchFolder folder;
  const std::string name = digest("contested");
  std::vector<std::jthread> ranks;
  for (const char letter : {'a', 'b', 'c'}) {
    ranks.emplace_back([&, letter] {
      DiskCache cache(folder.path(), 1 << 30);
      for (int i = 0; i < 50; ++i) {
        cache.write(name, std::string(100'000, letter));
        const std::string seen = cache.read(name).value_or("missing");
        EXPECT_TRUE(seen == std::string(100'000, seen.front()));
      }
    });
  }
  ranks.clear();
  EXPECT_EQ(folder.files().size(), 1);
}

TEST(DiskCache, AKillInMidWriteOrAFullDiskLeavesTheOldFile) {
  const ScratchFolder folder;
  const std::string name = digest("kept");
  DiskCache cache(folder.path(), 1 << 30);
  cache.write(name, "old");
  const auto overfill = [&](void (*on_signal)(int)) {
    const rlimit no_core{};
    const rlimit little{1000, 1000};
    setrlimit(RLIMIT_CORE, &no_core);
    setrlimit(RLIMIT_FSIZE, &little);
    std::signal(SIGXFSZ, on_signal);
    for (int i = 0; i < 2; ++i) cache.write(name, std::string(100'000, 'n'));
    std::_Exit(0);
  };
  GTEST_FLAG_SET(death_test_style, "fast");  // The child shares the folder.
  EXPECT_EXIT(overfill(SIG_IGN), ::testing::ExitedWithCode(0), "^[^\n]*cannot write[^\n]*\n$");
  EXPECT_EQ(folder.files().size(), 1);
  EXPECT_EXIT(overfill(SIG_DFL), ::testing::KilledBySignal(SIGXFSZ), "");
  EXPECT_EQ(cache.read(name), "old");
  cache.write(name, "new");
  EXPECT_EQ(cache.read(name), "new");
}

struct PrivateFolder : ScratchFolder {
  PrivateFolder() { fs::permissions(path(), fs::perms::owner_all); }
};

mode_t mode_of(const fs::path& path) { return static_cast<mode_t>(fs::status(path).permissions()); }

TEST(DiskCache, NewFoldersArePrivateAndItsCodeIsReadUnderAnyUmask) {
  for (const mode_t mask : {0, 002, 022, 077}) {
    const PrivateFolder folder;
    const fs::path root = folder.path() / "new/cache";
    const fs::path name = fs::path(digest("family")) / digest("result");
    const mode_t before = umask(mask);
    DiskCache(root / "tuning", 1 << 20).write(name, "hint");
    DiskCache code(root / "kernels", 1 << 20, DiskCache::Contents::code);
    code.write(digest("kernel"), "code");
    umask(before);
    EXPECT_EQ(code.read(digest("kernel")), "code");
    for (const auto& entry : fs::recursive_directory_iterator(folder.path())) {
      EXPECT_EQ(mode_of(entry), entry.is_directory() ? 0700 : 0644 & ~mask) << entry;
    }
  }
}

TEST(DiskCache, HintsAreSharedInAFolderThatWasMadeForThat) {
  const PrivateFolder folder;
  ASSERT_EQ(chmod(folder.path().c_str(), 01777), 0);
  const fs::path name = fs::path(digest("family")) / digest("result");
  const mode_t before = umask(002);
  DiskCache hints(folder.path() / "tuning", 1 << 20);
  hints.write(name, "hint");
  DiskCache(folder.path() / "kernels", 1 << 20, DiskCache::Contents::code).write(digest(""), "");
  umask(before);
  EXPECT_EQ(mode_of(folder.path() / "tuning" / name.parent_path()), 0775);
  EXPECT_EQ(mode_of(folder.path() / "kernels"), 0700);
  ASSERT_EQ(chmod((folder.path() / "tuning" / name).c_str(), 0666), 0);
  EXPECT_EQ(hints.read(name), "hint");
}

class StoredCode : public ::testing::Test {
 protected:
  StoredCode() { cache.write(name, "code"); }

  [[nodiscard]] bool is_read() const { return cache.read(name).has_value(); }

  PrivateFolder scratch;
  fs::path above = scratch.path() / "above";
  fs::path folder = above / "kernels";
  std::string name = digest("kernel");
  fs::path file = folder / name;
  DiskCache cache{folder, 1 << 20, DiskCache::Contents::code};
};

TEST_F(StoredCode, IsNotReadIfOthersMayWriteToItOrToAFolderAboveIt) {
  for (const fs::path& path : {file, folder, above, scratch.path()}) {
    for (const fs::perms bit : {fs::perms::group_write, fs::perms::others_write}) {
      fs::permissions(path, bit, fs::perm_options::add);
      EXPECT_FALSE(is_read()) << path;
      fs::permissions(path, bit, fs::perm_options::remove);
      EXPECT_TRUE(is_read()) << path;
    }
  }
  fs::permissions(above, fs::perms::all | fs::perms::sticky_bit);
  EXPECT_TRUE(is_read());
  fs::permissions(folder, fs::perms::all | fs::perms::sticky_bit);
  EXPECT_FALSE(is_read());
}

TEST_F(StoredCode, IsNotReadIfAnotherUserOwnsItOrAFolderAboveIt) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can give a file away";
  for (const fs::path& path : {file, folder, above}) {
    ASSERT_EQ(chown(path.c_str(), 12345, -1), 0);
    EXPECT_FALSE(is_read()) << path;
    ASSERT_EQ(chown(path.c_str(), 0, -1), 0);
    EXPECT_TRUE(is_read()) << path;
  }
}

TEST_F(StoredCode, IsNotReadThroughALinkOrFromAPipe) {
  const fs::path elsewhere = scratch.path() / "elsewhere";
  fs::rename(file, elsewhere);
  fs::create_symlink(elsewhere, file);
  EXPECT_FALSE(is_read());
  fs::remove(file);
  fs::create_hard_link(elsewhere, file);
  EXPECT_FALSE(is_read());
  fs::remove(file);
  ASSERT_EQ(mkfifo(file.c_str(), 0600), 0);
  EXPECT_FALSE(is_read());
  cache.write(name, "anew");
  EXPECT_EQ(cache.read(name), "anew");
}

TEST_F(StoredCode, MayLieBehindALinkToAFolderThatIsSafe) {
  const fs::path moved = scratch.path() / "moved";
  fs::rename(above, moved);
  fs::create_directory_symlink(moved, above);
  EXPECT_TRUE(is_read());
  fs::permissions(moved, fs::perms::all);
  EXPECT_FALSE(is_read());
}

TEST_F(StoredCode, IsNotWrittenWhereItWouldNotBeReadAndOneWarningSaysWhy) {
  fs::permissions(above, fs::perms::all);
  ::testing::internal::CaptureStderr();
  for (const char* kernel : {"second", "third"}) cache.write(digest(kernel), "code");
  const std::string warning = ::testing::internal::GetCapturedStderr();
  EXPECT_EQ(std::ranges::count(warning, '\n'), 1);
  EXPECT_NE(warning.find("another user can write to"), std::string::npos);
  EXPECT_EQ(scratch.files(), std::vector{file});
}

TEST(KernelCache, LoadsAKernelOnlyIfItIsSoundAndSafe) {
  if (const std::string why = nvrtc_unavailable(); !why.empty()) GTEST_SKIP() << why;
  const PrivateFolder folder;
  const gpu::KernelSource source{"fill", R"(extern "C" __global__ void fill(int* p) { *p = 1; })"};
  const auto load = [&](const char* architecture) {
    return gpu::KernelCache(folder.path()).code(source, {&gpu::require_compiler(), architecture});
  };

  const std::string code = load("sm_80");
  const fs::path file = folder.files().at(0);
  const std::string sound = read_file(file);
  const auto marked = fs::last_write_time(file) - std::chrono::hours(1);
  fs::last_write_time(file, marked);
  EXPECT_EQ(load("sm_80"), code);
  EXPECT_EQ(fs::last_write_time(file), marked);  // It was read, and not written again.

  std::string flipped = sound;
  flipped[flipped.size() / 2] ^= 1;
  for (const std::string& damaged : {flipped, sound.substr(0, 200), std::string()}) {
    std::ofstream(file, std::ios::binary) << damaged;
    EXPECT_EQ(load("sm_80"), code);
    EXPECT_EQ(read_file(file), sound);
  }
  fs::permissions(file, fs::perms::others_write, fs::perm_options::add);
  fs::last_write_time(file, marked);
  EXPECT_EQ(load("sm_80"), code);
  EXPECT_NE(fs::last_write_time(file), marked);  // It was compiled again, and replaced.
  EXPECT_NE(load("sm_90a"), code);
}

}  // namespace
}  // namespace faltung::testing
