#pragma once

#include "backends/gap_repair.hpp"
#include "backends/gpu/codegen/program.hpp"

namespace faltung::gpu {

inline Program gap_repair_program(const GapRepair& repair, DType dtype) {
  constexpr int kThreads = 128;
  return {.launches = {{.source = instantiate({.file = "families/gap_repair/kernel.cuh",
                                               .function = "repair_gaps",
                                               .arguments = "faltung::GapRepair",
                                               .dtype = dtype,
                                               .resident_threads = kThreads}),
                        .blocks = repair.groups * repair.in_channels,
                        .threads = kThreads,
                        .arguments = as_bytes(repair)}}};
}

}  // namespace faltung::gpu
