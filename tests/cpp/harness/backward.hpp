// The depthwise kernels that take both gradients at once.
#pragma once

#include <array>

#include "faltung/tensor.hpp"

namespace faltung::testing {

inline constexpr std::array kBackwardLayers{
    "backward bf16 n=3 g=24 in=13x11 out=13x11 kernel=3 pad=1 x=last y=last dx=last dw=first "
    "db=first",
    "backward f32 n=2 g=6 in=14x17 out=7x9 kernel=5 stride=2 pad=2 x=last y=last dx=last dw=last "
    "db=first",
    "backward f16 n=3 g=24 in=13x11 out=7x6 kernel=3 stride=2 pad=1 x=last y=last dx=last dw=first "
    "prologue=relu6 affine=sample",
    // Planes in several boxes, whose dx goes out from registers or through shared memory.
    "backward f32 n=2 g=2 in=168x64 out=168x64 kernel=3 pad=1 dx=first dw=first db=first "
    "padding_mode=reflect",
    "backward f16 n=3 g=5 in=5x15x13 out=5x8x7 kernel=3 stride=1x2x2 pad=1 dx=first dw=first",
    "backward bf16 n=2 g=2 in=23x29 out=23x29 kernel=3 pad=1 dx=first dw=first db=first "
    "padding_mode=circular",
};

/// Checks that a Call runs whichever is quicker of such a kernel and the two passes, and that it
/// gets the reference's gradients either way.
void check_backward_call(Device device);

}  // namespace faltung::testing
