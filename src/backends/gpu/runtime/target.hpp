// Which compiler serves a GPU, and for which architecture it compiles.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "backends/gpu/runtime/compiler.hpp"
#include "backends/gpu/runtime/driver.hpp"

namespace faltung::gpu {

struct Target {
  const Compiler* compiler;
  std::string architecture;  ///< As Compiler::compile takes it.
};

/// The best architecture for a GPU of this compute capability, from an NVRTC that knows those in
/// `known`. Nothing if the GPU is older than all of them.
std::optional<std::string> nvrtc_architecture(int capability, std::span<const int> known);

/// Throws UnsupportedError if no compiler here makes code that both the GPU and its driver take.
Target target_for(const Driver::Description& gpu);

/// The compilers for this machine's GPUs of one kind, such as "NVRTC 13.0". Throws
/// UnsupportedError if there is none.
std::string compiler_version(Device::Kind kind);

}  // namespace faltung::gpu
