// Compiling kernels at run time with NVRTC or hipRTC. This needs no GPU.
#pragma once

#include <compare>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "backends/gpu/runtime/library.hpp"

namespace faltung::gpu {

struct KernelFile {
  const char* name;
  const char* text;
};

/// The files in kernels/, which the build puts into the library.
std::span<const KernelFile> kernel_files();

/// One instantiation of a template in kernels/.
struct KernelSource {
  std::string name;  ///< Of the kernel that the text defines.
  std::string text;  ///< May include the files in kernels/ by name.

  auto operator<=>(const KernelSource&) const = default;
};

/// Lives as long as the process, and any thread may use it.
class Compiler {
 public:
  /// The signatures are those of nvrtc.h in CUDA 13.0 and hiprtc.h in HIP 5.2. Zero is success.
  struct Api {
    [[nodiscard]] Library::Symbol find(const char* name) const;
    [[nodiscard]] Library::Symbol in_nvrtc(const char* name) const;

    Library library;
    std::string prefix;  ///< Of its functions.
    std::string binary;  ///< What those call machine code.

    int (*create)(void** program, const char* text, const char* name, int headers,
                  const char* const* header_texts,
                  const char* const* header_names) = find("CreateProgram");
    int (*destroy)(void** program) = find("DestroyProgram");
    int (*compile)(void* program, int count, const char* const*) = find("CompileProgram");
    int (*log_size)(void* program, std::size_t*) = find("GetProgramLogSize");
    int (*log)(void* program, char*) = find("GetProgramLog");
    int (*code_size)(void* program, std::size_t*) = find(("Get" + binary + "Size").c_str());
    int (*code)(void* program, char*) = find(("Get" + binary).c_str());
    int (*version)(int* major, int* minor) = find("Version");
    const char* (*error_string)(int) = find("GetErrorString");

    // These are null in hipRTC.
    int (*ptx_size)(void* program, std::size_t*) = in_nvrtc("GetPTXSize");
    int (*ptx)(void* program, char*) = in_nvrtc("GetPTX");
    int (*capability_count)(int*) = in_nvrtc("GetNumSupportedArchs");
    int (*capabilities)(int*) = in_nvrtc("GetSupportedArchs");
  };

  /// NVRTC 12 or 13. These throw UnsupportedError if the library is missing or too old.
  static const Compiler& nvrtc(int major);
  static const Compiler& hiprtc();

  /// Such as "NVRTC 13.0".
  [[nodiscard]] const std::string& name() const { return name_; }
  /// Changes with all that `compile` depends on apart from its arguments.
  [[nodiscard]] const std::string& fingerprint() const { return fingerprint_; }
  /// The compute capabilities that NVRTC knows, in ascending order.
  [[nodiscard]] std::vector<int> capabilities() const;

  /// Machine code for an architecture such as "sm_90a" or "gfx942", or PTX for one such as
  /// "compute_90". Throws Error, with the compiler's log.
  [[nodiscard]] std::string compile(const KernelSource& source,
                                    const std::string& architecture) const;

 private:
  struct Dialect;
  Compiler(Api api, const Dialect& dialect);

  Api api_;
  std::string name_;
  std::vector<const char*> options_;
  std::string target_option_;
  std::string prelude_;
  std::string fingerprint_;
};

/// The major versions of NVRTC that faltung knows, up to `newest`, in the order to try them: one
/// that the process has loaded already, and then the newer first.
std::vector<int> nvrtc_majors(int newest);

/// The first NVRTC that can be loaded, whatever the GPUs are. Throws UnsupportedError.
const Compiler& require_compiler();

}  // namespace faltung::gpu
