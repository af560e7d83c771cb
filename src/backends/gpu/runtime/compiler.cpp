#include "backends/gpu/runtime/compiler.hpp"

#include <array>
#include <memory>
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

/// With -default-device, headers that the host shares need no annotations.
constexpr std::array kOptions{"--std=c++20", "-default-device"};

/// The signatures are those of nvrtc.h in CUDA 13.0. Zero is success.
struct Nvrtc {
  Library library{"libnvrtc.so.13", "libnvrtc.so.12"};

  int (*create)(void** program, const char* text, const char* name, int headers,
                const char* const* header_texts,
                const char* const* header_names) = library["nvrtcCreateProgram"];
  int (*destroy)(void** program) = library["nvrtcDestroyProgram"];
  int (*compile)(void* program, int count, const char* const*) = library["nvrtcCompileProgram"];
  int (*log_size)(void* program, std::size_t*) = library["nvrtcGetProgramLogSize"];
  int (*log)(void* program, char*) = library["nvrtcGetProgramLog"];
  int (*code_size)(void* program, std::size_t*) = library["nvrtcGetCUBINSize"];
  int (*code)(void* program, char*) = library["nvrtcGetCUBIN"];
  int (*version)(int* major, int* minor) = library["nvrtcVersion"];
  const char* (*error_string)(int) = library["nvrtcGetErrorString"];
};

const Nvrtc& nvrtc() {
  static const Nvrtc* const loaded = new Nvrtc();
  return *loaded;
}

/// Reads a program's log or its code.
std::string read(void* program, int (*get_size)(void*, std::size_t*), int (*get)(void*, char*)) {
  std::size_t size = 0;
  if (get_size(program, &size) != 0) return {};
  std::string bytes(size, '\0');
  return get(program, bytes.data()) == 0 ? bytes : std::string();
}

}  // namespace

void require_compiler() { nvrtc(); }

std::string compiler_version() {
  int major = 0;
  int minor = 0;
  nvrtc().version(&major, &minor);
  return concat("NVRTC ", major, '.', minor);
}

const std::string& compiler_digest() {
  static const std::string value = [] {
    std::string inputs = compiler_version() + join(kOptions, " ");
    for (const KernelFile& file : kKernelFiles) inputs += concat(file.name, '\n', file.text);
    return digest(inputs);
  }();
  return value;
}

std::string compile(const KernelSource& source, const std::string& architecture) {
  const Nvrtc& api = nvrtc();
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const KernelFile& file : kKernelFiles) {
    names.push_back(file.name);
    texts.push_back(file.text);
  }

  void* program = nullptr;
  int status = api.create(&program, source.text.c_str(), source.name.c_str(),
                          static_cast<int>(names.size()), texts.data(), names.data());
  if (status != 0) throw Error(concat("NVRTC could not start: ", api.error_string(status)));
  const std::unique_ptr<void*, int (*)(void**)> owner(&program, api.destroy);

  const std::string target = "--gpu-architecture=" + architecture;
  std::vector options(kOptions.begin(), kOptions.end());
  options.push_back(target.c_str());
  status = api.compile(program, static_cast<int>(options.size()), options.data());
  std::string code = status == 0 ? read(program, api.code_size, api.code) : std::string();
  if (code.empty()) {
    throw Error(concat("NVRTC could not compile ", source.name, " for ", architecture, ": ",
                       api.error_string(status), '\n', read(program, api.log_size, api.log).c_str(),
                       source.text));
  }
  return code;
}

}  // namespace faltung::gpu
