#include "harness/environment.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <future>
#include <thread>
#include <vector>

#include "backends/backend.hpp"
#include "backends/gpu/runtime/compiler.hpp"
#include "faltung/error.hpp"

namespace faltung::testing {

std::string unavailable(Device device) {
  try {
    backend_of(device);
    return {};
  } catch (const Error& error) {
    return error.what();
  }
}

std::string nvrtc_unavailable() {
  try {
    gpu::require_compiler();
    return {};
  } catch (const Error& error) {
    if (setting("FALTUNG_TEST_REQUIRE_NVRTC", 0) != 0) throw;
    return error.what();
  }
}

int setting(const char* name, int fallback) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::stoi(value) : fallback;
}

Solver solver_named(const std::string& name) {
  const std::vector<Solver> all = default_solvers();
  return all.at(std::ranges::find(all, name, &Solver::name) - all.begin());
}

int samples() { return setting("FALTUNG_TEST_SAMPLES", kDefaultSamples); }

void for_each_index(Device device, std::size_t count,
                    const std::function<void(std::size_t)>& work) {
  std::atomic<std::size_t> next = 0;
  const auto drain = [&] {
    for (std::size_t i = next++; i < count; i = next++) work(i);
  };
  const auto cores = static_cast<int>(std::thread::hardware_concurrency());
  const int threads = device == Device::cpu() ? 1 : setting("FALTUNG_TEST_THREADS", cores);
  std::vector<std::future<void>> others;
  for (int i = 1; i < threads; ++i) others.push_back(std::async(std::launch::async, drain));
  drain();
  for (auto& other : others) other.get();
}

}  // namespace faltung::testing
