#include "harness/thin_layers.hpp"

#include <gtest/gtest.h>

#include <array>

#include "backends/gpu/execute.hpp"
#include "backends/gpu/solvers.hpp"
#include "harness/conformance.hpp"
#include "harness/environment.hpp"

namespace faltung::testing {
namespace {

struct Layer {
  const char* problem;
  const char* options;  ///< Those that its programs must have.
};

constexpr auto kLayers = std::to_array<Layer>({
    // Rows of an odd length, whose runs are shifted.
    {"forward bf16 n=3 k=32 in=2510 out=501 kernel=10 stride=5 bias=y accumulate",
     "tile=2x1x8,grain=16"},
    {"data f32 n=3 k=24 in=2512 out=501 kernel=10 stride=5 bias=x", "tile=2x1x4,rounds=2"},
    {"weight f16 n=3 k=24 in=1003 out=502 kernel=5 stride=2 pad=2 bias=y", "tile=4x1x8"},
    // Boxes with halos on all sides, and lanes or chunks with channels to spare.
    {"forward f16 n=2 c=2 k=22 in=7x9x21 out=7x9x21 kernel=3 pad=1 y=last residual=last "
     "activation=relu padding_mode=reflect,zeros,circular",
     "tile=4x1x4"},
    {"data bf16 n=2 k=20 in=7x9x21 out=7x9x21 kernel=3 pad=1 y=last accumulate",
     "tile=4x1x4,lanes=2x64,box=3x12"},
    {"weight f32 n=5 c=3 k=10 in=29x40 out=15x20 kernel=3 stride=2 pad=1 x=last bias=y",
     "tile=4x1x4"},
    {"data f64 n=3 c=2 k=6 in=31x50 out=10x15 kernel=2x3 stride=3 dilation=2x4 pad=0x1",
     "tile=2x2x1"},
});

}  // namespace

void check_thin_layers(Device device, int most) {
  gpu::Gpu& gpu = gpu::Gpu::at(device);
  gpu::Hardware hardware = gpu.hardware();
  hardware.multiprocessors = 1;
  const gpu::Programs thin{gpu::offer_thin, /*portable=*/true};
  for_each_index(device, kLayers.size(), [&](std::size_t i) {
    const Problem problem = parse_problem(kLayers.at(i).problem);
    const gpu::Recipe wanted = gpu::Recipe(kLayers.at(i).options, true).without("");
    const gpu::ProgramOffer offered = thin.on(hardware, problem, wanted);
    std::vector<Candidate> candidates;
    for (const gpu::Program& program : offered.programs) {
      if (std::ssize(candidates) == most) break;
      candidates.push_back({.recipe = program.options});
      candidates.back().build = [&gpu, program] { return gpu::executable(gpu, program); };
    }
    EXPECT_GT(check_candidates(problem, device, candidates), 0) << to_string(problem);
  });
}

}  // namespace faltung::testing
