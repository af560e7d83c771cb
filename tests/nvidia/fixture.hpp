#pragma once

#include <gmock/gmock.h>

#include <string>
#include <typeinfo>
#include <vector>

#include "faltung/error.hpp"
#include "faltung/planner.hpp"
#include "machine.hpp"

namespace faltung::testing {

// Their limits are those in the CUDA Programming Guide's table of compute capabilities.
inline constexpr stub::Gpu kK80{"Tesla K80", 37, 13, 48};
inline constexpr stub::Gpu kV100{"Tesla V100", 70, 80, 96};
inline constexpr stub::Gpu kT4{"Tesla T4", 75, 40, 64};
inline constexpr stub::Gpu kRtx3090{"GeForce RTX 3090", 86, 82, 99};
inline constexpr stub::Gpu kH100{"H100", 90, 132, 227};
inline constexpr stub::Gpu kB200{"B200", 100, 148, 227};
inline constexpr stub::Gpu kB300{"B300", 103, 148, 227};
inline constexpr stub::Gpu kThor{"Jetson Thor", 110, 20, 227};
inline constexpr stub::Gpu kRtx5090{"GeForce RTX 5090", 120, 170, 99};
inline constexpr stub::Gpu kGb10{"GB10", 121, 48, 99};

inline constexpr Device kDevice = Device::cuda();

/// faltung loads each library once, so every test needs a process of its own.
class Nvidia : public ::testing::Test {
 protected:
  /// Loads the stubs, and the real NVRTC in these major versions.
  static void install(const stub::Machine& machine, const std::vector<int>& nvrtc = {13},
                      const char* driver = STUB_CUDA);
  static void load(const std::string& library);

  void TearDown() override;
};

/// Matches a function that throws Error itself, and none of its kinds.
inline auto throws_a_fault() {
  return ::testing::Throws<Error>(
      ::testing::Truly([](const Error& error) { return typeid(error) == typeid(Error); }));
}

/// The adapters, and the GPU's solvers whose names start like this.
std::vector<Solver> solvers_like(const std::vector<std::string>& starts);
std::vector<Solver> own_solvers();

/// The stubs compute nothing. So after each candidate's launches, this has the reference write the
/// result, which lets a plan pass the planner's check.
std::vector<Solver> with_right_results(std::vector<Solver> solvers);

}  // namespace faltung::testing
