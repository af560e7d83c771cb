#pragma once

#include "backends/gpu/codegen/program.hpp"
#include "problem/decode.hpp"

namespace faltung::gpu {

/// Its kernel takes DecodePointers.
inline Program decode_program(const Decode& decode, DType dtype) {
  constexpr int kThreads = 128;
  return {.launches = {{.source = instantiate({.file = "families/causal/small_kernels.cuh",
                                               .function = "causal_decode",
                                               .arguments = "faltung::Decode",
                                               .dtype = dtype,
                                               .pointers = "faltung::DecodePointers"}),
                        .blocks = ceil_div(decode.batch * decode.channels, kThreads),
                        .threads = kThreads,
                        .arguments = as_bytes(decode)}}};
}

}  // namespace faltung::gpu
