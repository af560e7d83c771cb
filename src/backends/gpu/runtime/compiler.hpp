// Compiling kernels at run time with NVRTC or hipRTC. This needs no GPU.
#pragma once

#include <compare>
#include <string>

#include "faltung/tensor.hpp"

namespace faltung::gpu {

/// One instantiation of a template in kernels/.
struct KernelSource {
  std::string name;  ///< Of the kernel that the text defines.
  std::string text;  ///< May include the files in kernels/ by name.

  auto operator<=>(const KernelSource&) const = default;
};

/// Throws Error if the compiler for that kind of GPU cannot be loaded.
void require_compiler(Device::Kind kind = Device::Kind::cuda);

/// Such as "NVRTC 13.0". Throws Error if it cannot be loaded.
std::string compiler_version(Device::Kind kind);

/// Changes with all that `compile` depends on apart from its arguments.
const std::string& compiler_digest(const std::string& architecture);

/// The machine code for an architecture such as "sm_90a" or "gfx942". Throws Error, with the
/// compiler's log.
std::string compile(const KernelSource& source, const std::string& architecture);

}  // namespace faltung::gpu
