// What the tests can ask of the simulated HIP run-time and MIOpen.
//
// There are two GPUs, a gfx942 and a gfx1100. Their memory is the host's, and all work is done at
// once. A kernel is checked when it is loaded and launched, but does nothing.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace simulation {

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
