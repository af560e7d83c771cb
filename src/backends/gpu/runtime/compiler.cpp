#include "backends/gpu/runtime/compiler.hpp"

#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "backends/gpu/runtime/library.hpp"
#include "core/disk_cache.hpp"
#include "core/text.hpp"

namespace faltung::gpu {
namespace {

struct KernelFile {
  const char* name;
  const char* text;
};

constexpr std::array kKernelFiles{
#include "kernel_files.inc"
};

using Version = std::pair<int, int>;

struct Option {
  const char* text;
  Version since{};
};

/// How NVRTC and hipRTC differ. Each is told that a function without annotations may run on the
/// device, so that the host can share headers with it.
struct Dialect {
  std::string name;
  std::string prefix;  ///< Of its functions.
  std::string code;    ///< What those call machine code.
  std::vector<Option> options;
  std::string target_option;
  std::string prelude;
};

/// The signatures are those of nvrtc.h in CUDA 13.0 and hiprtc.h in HIP 5.2. Zero is success.
struct Compiler {
  [[nodiscard]] Library::Symbol find(const std::string& name) const {
    return library[(dialect.prefix + name).c_str()];
  }

  [[nodiscard]] Version release() const {
    Version found;
    version(&found.first, &found.second);
    return found;
  }

  [[nodiscard]] std::string describe() const {
    const auto [major, minor] = release();
    return concat(dialect.name, ' ', major, '.', minor);
  }

  [[nodiscard]] std::vector<const char*> options() const {
    std::vector<const char*> known;
    for (const auto& [text, since] : dialect.options) {
      if (since <= release()) known.push_back(text);
    }
    return known;
  }

  [[nodiscard]] std::string digest_inputs() const {
    std::string inputs = describe() + join(options(), " ") + dialect.prelude;
    for (const KernelFile& file : kKernelFiles) inputs += concat(file.name, '\n', file.text);
    return digest(inputs);
  }

  Library library;
  Dialect dialect;

  int (*create)(void** program, const char* text, const char* name, int headers,
                const char* const* header_texts,
                const char* const* header_names) = find("CreateProgram");
  int (*destroy)(void** program) = find("DestroyProgram");
  int (*compile)(void* program, int count, const char* const*) = find("CompileProgram");
  int (*log_size)(void* program, std::size_t*) = find("GetProgramLogSize");
  int (*log)(void* program, char*) = find("GetProgramLog");
  int (*code_size)(void* program, std::size_t*) = find("Get" + dialect.code + "Size");
  int (*code)(void* program, char*) = find("Get" + dialect.code);
  int (*version)(int* major, int* minor) = find("Version");
  const char* (*error_string)(int) = find("GetErrorString");

  std::string fingerprint = digest_inputs();
};

const Compiler& compiler_for(Device::Kind kind) {
  if (kind == Device::Kind::cuda) {
    // The driver's cache would only hold a second copy of each kernel.
    static const auto* const nvrtc = new Compiler{{"libnvrtc.so.13", "libnvrtc.so.12"},
                                                  {.name = "NVRTC",
                                                   .prefix = "nvrtc",
                                                   .code = "CUBIN",
                                                   .options = {{"--std=c++20"},
                                                               {"-default-device"},
                                                               {"--minimal", {12, 4}},
                                                               {"--no-cache", {12, 9}}},
                                                   .target_option = "--gpu-architecture="}};
    return *nvrtc;
  }
  static const auto* const hiprtc =
      new Compiler{{"libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so"},
                   {.name = "hipRTC",
                    .prefix = "hiprtc",
                    .code = "Code",
                    .options = {{"-std=c++20"}, {"-fno-strict-aliasing"}},
                    .target_option = "--offload-arch=",
                    .prelude = "#pragma clang force_cuda_host_device begin\n"}};
  return *hiprtc;
}

const Compiler& compiler_for(const std::string& architecture) {
  return compiler_for(architecture.starts_with("gfx") ? Device::Kind::hip : Device::Kind::cuda);
}

/// Reads a program's log or its code.
std::string read(void* program, int (*get_size)(void*, std::size_t*), int (*get)(void*, char*)) {
  std::size_t size = 0;
  if (get_size(program, &size) != 0) return {};
  std::string bytes(size, '\0');
  return get(program, bytes.data()) == 0 ? bytes : std::string();
}

}  // namespace

void require_compiler(Device::Kind kind) { compiler_for(kind); }

std::string compiler_version(Device::Kind kind) { return compiler_for(kind).describe(); }

const std::string& compiler_digest(const std::string& architecture) {
  return compiler_for(architecture).fingerprint;
}

std::string compile(const KernelSource& source, const std::string& architecture) {
  const Compiler& api = compiler_for(architecture);
  const Dialect& dialect = api.dialect;
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const KernelFile& file : kKernelFiles) {
    names.push_back(file.name);
    texts.push_back(file.text);
  }

  void* program = nullptr;
  int status = api.create(&program, (dialect.prelude + source.text).c_str(), source.name.c_str(),
                          static_cast<int>(names.size()), texts.data(), names.data());
  if (status != 0)
    throw Error(concat(dialect.name, " could not start: ", api.error_string(status)));
  const std::unique_ptr<void*, int (*)(void**)> owner(&program, api.destroy);

  const std::string target = dialect.target_option + architecture;
  std::vector options = api.options();
  options.push_back(target.c_str());
  status = api.compile(program, static_cast<int>(options.size()), options.data());
  std::string code = status == 0 ? read(program, api.code_size, api.code) : std::string();
  if (code.empty()) {
    throw Error(concat(dialect.name, " could not compile ", source.name, " for ", architecture,
                       ": ", api.error_string(status), '\n',
                       read(program, api.log_size, api.log).c_str(), source.text));
  }
  return code;
}

}  // namespace faltung::gpu
