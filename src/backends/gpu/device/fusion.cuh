// The features that this kernel is compiled for.
#pragma once

#include "backends/gpu/device/arguments.hpp"

// Each kernel is compiled alone. The source of one that fuses anything defines this first.
#ifndef FALTUNG_FUSION
#define FALTUNG_FUSION Fusion()
#endif

namespace faltung::gpu::kernels {

inline constexpr Fusion kFusion = FALTUNG_FUSION;

}  // namespace faltung::gpu::kernels
