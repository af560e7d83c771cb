// What the tests can ask of the simulated HIP run-time and MIOpen.
//
// There are two GPUs, a gfx942 and a gfx1100. Their memory is the host's, and all work is done at
// once. A kernel is checked when it is loaded and launched. One from AMD's hipRTC then does
// nothing. One from host_hiprtc.cpp is executed, in waves of 64 on the first GPU and of 32 on the
// second.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace simulation {

/// Code for the host is this, and then a path.
inline constexpr std::string_view kHostCode = "host:";
/// From now on the host's hipRTC replaces this text in the kernels' headers, to break them.
void edit_kernels(std::string from, std::string to);

/// Notes a breach unless the rule holds, and returns whether it does.
bool require(bool holds, const char* rule);
/// The rules that were broken since the last call.
std::vector<std::string> take_breaches();

int current_device();
/// Whether these bytes lie within one live allocation of the current device.
bool is_device_memory(const void* first, std::size_t bytes);
/// A stream on which work is captured, and nothing may be waited for.
void* capturing_stream();

/// Allocations and events.
std::size_t live_hip_objects();
std::size_t live_miopen_descriptors();
/// The stream of the latest convolution.
void* latest_miopen_stream();

}  // namespace simulation
