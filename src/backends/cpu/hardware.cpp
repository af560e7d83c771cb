#include "backends/cpu/hardware.hpp"

#ifdef __APPLE__
#include <sys/sysctl.h>
#endif
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>

namespace faltung::cpu {

#ifdef __APPLE__

namespace {

/// It stays zero if the system lacks the name.
template <class Value>
Value system_value(const char* name) {
  Value value{};
  std::size_t size = sizeof(value);
  sysctlbyname(name, &value, &size, nullptr, 0);
  return value;
}

}  // namespace

std::string model_name() {
  return system_value<std::array<char, 256>>("machdep.cpu.brand_string").data();
}

int64_t level_two_bytes() {
  return system_value<int>("hw.perflevel0.l2cachesize") /
         std::max(system_value<int>("hw.perflevel0.cpusperl2"), 1);
}

#else

std::string model_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    const std::size_t colon = line.find(": ");
    const bool names_model = line.starts_with("model name") || line.starts_with("CPU part");
    if (names_model && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "unknown processor";
}

int64_t level_two_bytes() { return sysconf(_SC_LEVEL2_CACHE_SIZE); }

#endif

}  // namespace faltung::cpu
