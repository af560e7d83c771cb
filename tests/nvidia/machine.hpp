// The machine that the stub CUDA driver and the stub cuDNN pretend to be, and what they have seen.
//
// Its memory is the host's, and all work is done at once. A kernel is checked when it is loaded and
// when it is launched, but does nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace stub {

struct Gpu {
  const char* name;
  int capability;
  int multiprocessors;
  int shared_kib;  ///< The most that a block can have, if it asks.
  bool memory_pools = true;
  int memory_kilohertz = 5'000'000;
};

/// One entry in the list that cuDNN's heuristics return, for any problem.
struct Engine {
  std::int64_t number;
  std::vector<int> notes{};
  int plan_status = 0;
  bool compiles = false;
};

struct Machine {
  std::vector<Gpu> gpus;
  int driver_version = 13000;
  std::size_t cudnn_version = 91900;
  std::vector<Engine> engines{};
  std::vector<Engine> fallback_engines{};

  // What these calls return.
  int init_status = 0;
  int load_status = 0;
  int launch_status = 0;
  int cudnn_create_status = 0;
  int cudnn_graph_status = 0;

  std::set<std::string> architectures{};  ///< Of all code that was loaded, such as "compute_90".
  int launches = 0;
  std::set<std::int64_t> engines_run{};
  std::set<const void*> allocations{};
  std::vector<std::string> breaches{};  ///< The rules of the real libraries that were broken.
};

/// A test uses it only while faltung is idle, and the stubs only under `mutex`.
Machine& machine();
std::recursive_mutex& mutex();

/// Notes a breach unless the rule holds, and returns whether it does.
bool require(bool holds, const std::string& rule);

/// A stream on which work is captured.
void* capturing_stream();

}  // namespace stub
