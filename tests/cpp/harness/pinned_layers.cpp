#include "harness/pinned_layers.hpp"

#include <gtest/gtest.h>

#include <array>
#include <span>

#include "backends/gpu/execute.hpp"
#include "backends/gpu/solvers.hpp"
#include "harness/conformance.hpp"
#include "harness/environment.hpp"
#include "support/text.hpp"

namespace faltung::testing {
namespace {

struct Layer {
  const char* problem;
  const char* options;  ///< Those that its programs must have.
};

constexpr auto kThinLayers = std::to_array<Layer>({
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

/// Their last walks are short, and their tiles overhang the planes.
constexpr auto kWalks = std::to_array<Layer>({
    {"forward bf16 n=2 g=6 in=11x7x9 out=11x7x9 kernel=3 pad=1 x=last y=last bias=y moments",
     "tile=1x2x4,walk=4"},
    {"data f32 n=2 g=5 in=10x9x9 out=11x5x5 kernel=2x3x3 stride=1x2x2 pad=1 x=last y=last "
     "accumulate",
     "tile=1x2x4,walk=4"},
    {"weight f16 n=2 g=6 in=13x7x9 out=11x7x9 kernel=3 pad=0x1x1 x=last y=last bias=y",
     "tile=1x2x4,walk=6"},
});

/// A recipe rules out only other values of an option, and not programs without it.
bool has_options(const gpu::Program& program, std::string_view options) {
  return std::ranges::all_of(split(options, ','), [&](std::string_view option) {
    return program.options.find(option.substr(0, option.find('='))) != std::string::npos;
  });
}

void check(gpu::Family* family, std::span<const Layer> layers, Device device, int most) {
  gpu::Gpu& gpu = gpu::Gpu::at(device);
  gpu::Hardware hardware = gpu.hardware();
  hardware.multiprocessors = 1;
  const gpu::Programs programs{family, /*portable=*/true};
  for_each_index(device, layers.size(), [&](std::size_t i) {
    const Problem problem = parse_problem(layers[i].problem);
    const gpu::Recipe wanted = gpu::Recipe(layers[i].options, true).without("");
    const gpu::ProgramOffer offered = programs.on(hardware, problem, wanted);
    std::vector<Candidate> candidates;
    for (const gpu::Program& program : offered.programs) {
      if (std::ssize(candidates) == most || !has_options(program, layers[i].options)) continue;
      candidates.push_back({.recipe = program.options});
      candidates.back().build = [&gpu, program] { return gpu::executable(gpu, program); };
    }
    EXPECT_GT(check_candidates(problem, device, candidates), 0) << to_string(problem);
  });
}

}  // namespace

void check_thin_layers(Device device, int most) {
  check(gpu::offer_thin, kThinLayers, device, most);
}

void check_walks(Device device, int most) {
  check(gpu::offer_depthwise_pixels, kWalks, device, most);
}

}  // namespace faltung::testing
