#include "backends/gpu/runtime/compiler.hpp"

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "support/disk_cache.hpp"
#include "support/text.hpp"

namespace faltung::gpu {
namespace {

constexpr std::array kKernelFiles{
#include "kernel_files.inc"
};

constexpr std::array kNvrtcMajors{13, 12};

using Version = std::pair<int, int>;

std::string nvrtc_file(int major) { return concat("libnvrtc.so.", major); }

Library load_nvrtc(int major) {
  constexpr Version kFirstWithBitCast{12, 3};
  Library library({nvrtc_file(major)});
  const decltype(Compiler::Api::version) version = library["nvrtcVersion"];
  Version release;
  version(&release.first, &release.second);
  if (release < kFirstWithBitCast) {
    throw UnsupportedError(concat("NVRTC ", release.first, '.', release.second,
                                  " is too old: faltung's kernels need 12.3"));
  }
  return library;
}

/// Reads a program's log or its code.
std::string read(void* program, int (*get_size)(void*, std::size_t*), int (*get)(void*, char*)) {
  std::size_t size = 0;
  if (get_size(program, &size) != 0) return {};
  std::string bytes(size, '\0');
  return get(program, bytes.data()) == 0 ? bytes : std::string();
}

}  // namespace

/// How NVRTC and hipRTC differ. Each is told that a function without annotations may run on the
/// device, so that the host can share headers with it.
struct Compiler::Dialect {
  struct Option {
    const char* text;
    Version since{};
  };

  std::string name;
  bool tells_its_release;  ///< hipRTC gives the same version in every release.
  std::vector<Option> options;
  std::string target_option;
  std::string prelude;
};

std::span<const KernelFile> kernel_files() { return kKernelFiles; }

Library::Symbol Compiler::Api::find(const char* name) const {
  return library[(prefix + name).c_str()];
}

Library::Symbol Compiler::Api::in_nvrtc(const char* name) const {
  return prefix == "nvrtc" ? find(name) : Library::Symbol{};
}

Compiler::Compiler(Api api, const Dialect& dialect)
    : api_(std::move(api)), target_option_(dialect.target_option), prelude_(dialect.prelude) {
  constexpr std::size_t kShownDigits = 8;
  Version release;
  api_.version(&release.first, &release.second);
  const std::string build = api_.library.build_digest((api_.prefix + "Version").c_str());
  name_ = dialect.tells_its_release
              ? concat(dialect.name, ' ', release.first, '.', release.second)
              : concat(dialect.name, " build ", build.substr(0, kShownDigits));
  for (const auto& [text, since] : dialect.options) {
    if (since <= release) options_.push_back(text);
  }

  std::string inputs = name_ + build + join(options_, " ") + prelude_;
  for (const KernelFile& file : kKernelFiles) inputs += concat(file.name, '\n', file.text);
  fingerprint_ = digest(inputs);
}

const Compiler& Compiler::nvrtc(int major) {
  const auto load = [major] {
    // The driver's cache would only hold a second copy of each kernel.
    return new Compiler({load_nvrtc(major), "nvrtc", "CUBIN"},
                        {.name = "NVRTC",
                         .tells_its_release = true,
                         .options = {{"--std=c++20"},
                                     {"-default-device"},
                                     {"--minimal", {12, 4}},
                                     {"--no-cache", {12, 9}}},
                         .target_option = "--gpu-architecture="});
  };
  if (major == kNvrtcMajors.front()) {
    static const Compiler* const newer = load();
    return *newer;
  }
  static const Compiler* const older = load();
  return *older;
}

const Compiler& Compiler::hiprtc() {
  static const auto* const loaded = new Compiler(
      {Library({"libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so"}), "hiprtc", "Code"},
      {.name = "hipRTC",
       .tells_its_release = false,
       .options = {{"-std=c++20"}, {"-fno-strict-aliasing"}},
       .target_option = "--offload-arch=",
       .prelude = "#pragma clang force_cuda_host_device begin\n"});
  return *loaded;
}

std::vector<int> Compiler::capabilities() const {
  int count = 0;
  api_.capability_count(&count);
  std::vector<int> known(count);
  api_.capabilities(known.data());
  return known;
}

std::string Compiler::compile(const KernelSource& source, const std::string& architecture) const {
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const KernelFile& file : kKernelFiles) {
    names.push_back(file.name);
    texts.push_back(file.text);
  }

  void* program = nullptr;
  int status = api_.create(&program, (prelude_ + source.text).c_str(), source.name.c_str(),
                           static_cast<int>(names.size()), texts.data(), names.data());
  if (status != 0) throw Error(concat(name_, " could not start: ", api_.error_string(status)));
  const std::unique_ptr<void*, int (*)(void**)> owner(&program, api_.destroy);

  const std::string target = target_option_ + architecture;
  std::vector options = options_;
  options.push_back(target.c_str());
  status = api_.compile(program, static_cast<int>(options.size()), options.data());
  std::string code;
  if (status == 0) {
    code = architecture.starts_with("compute_") ? read(program, api_.ptx_size, api_.ptx)
                                                : read(program, api_.code_size, api_.code);
  }
  if (code.empty()) {
    throw Error(concat(name_, " could not compile ", source.name, " for ", architecture, ": ",
                       api_.error_string(status), '\n',
                       read(program, api_.log_size, api_.log).c_str(), source.text));
  }
  return code;
}

std::vector<int> nvrtc_majors(int newest) {
  std::vector<int> majors(kNvrtcMajors.begin(), kNvrtcMajors.end());
  std::erase_if(majors, [&](int major) { return major > newest; });
  std::stable_partition(majors.begin(), majors.end(),
                        [](int major) { return Library::is_loaded(nvrtc_file(major)); });
  return majors;
}

const Compiler& require_compiler() {
  std::vector<std::string> reasons;
  for (const int major : nvrtc_majors(kNvrtcMajors.front())) {
    try {
      return Compiler::nvrtc(major);
    } catch (const UnsupportedError& error) {
      reasons.emplace_back(error.what());
    }
  }
  throw UnsupportedError(join(reasons, "; "));
}

}  // namespace faltung::gpu
