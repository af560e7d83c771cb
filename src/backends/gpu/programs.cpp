// What is added to every family's programs: the fused features, the prefetches and the variants.
#include <algorithm>

#include "backends/gpu/codegen/fusion.hpp"
#include "backends/gpu/codegen/prefetch.hpp"
#include "backends/gpu/solvers.hpp"
#include "support/text.hpp"

namespace faltung::gpu {
namespace {

/// Kernels that are not portable use tensor cores and asynchronous copies as Ampere has them.
constexpr int kAmpere = 80;
/// Each takes about a millisecond to time.
constexpr std::size_t kMostVariants = 10;

/// Memory takes writes some 5% faster from blocks that the hardware deals out as others end, than
/// from persistent ones. But each wave costs microseconds, so only a long pass can gain.
constexpr std::array kWaves{2, 3, 4, 6, 8};
constexpr double kFewestBytesForWaves = 100e6;

/// Ends the recipe of a persistent program that is made for so many times the multiprocessors.
std::string in_waves(int waves) { return concat(",oversubscribed=", waves); }

Hardware enlarged(Hardware hardware, int waves) {
  hardware.multiprocessors *= waves;
  return hardware;
}

}  // namespace

ProgramOffer Programs::on(const Hardware& hardware, const Problem& problem,
                          const Recipe& wanted) const {
  if (!portable && hardware.capability < kAmpere) {
    return ProgramOffer::decline(
        hardware.capability == 0 ? "it needs NVIDIA's PTX instructions"
                                 : concat("it needs sm_80 or later, not sm_", hardware.capability));
  }
  if (std::string reason = refusal_of_features(problem); !reason.empty())
    return ProgramOffer::decline(reason);

  const std::string& text = wanted.text();
  const auto* const waves =
      std::ranges::find_if(kWaves, [&](int count) { return text.ends_with(in_waves(count)); });
  ProgramOffer offered = waves == kWaves.end() ? family(problem, hardware, wanted)
                                               : family(problem, enlarged(hardware, *waves),
                                                        Recipe(text.substr(0, text.rfind(','))));
  for (Program& program : offered.programs) {
    if (waves != kWaves.end()) program.options += in_waves(*waves);
    fuse(program, problem, hardware);
    add_prefetches(program, problem, hardware);
  }
  return offered;
}

std::vector<Program> Programs::variants_of(const Program& program, const Hardware& hardware,
                                           const Problem& problem) const {
  std::vector<Program> variants;
  const auto is_variant = [&](const Program& other) {
    return other.options != program.options &&
           std::ranges::equal(other.launches, program.launches, {}, &Launch::source,
                              &Launch::source);
  };
  if (!launch_options.empty()) {
    Recipe looser(program.options, /*is_exhaustive=*/true);
    for (const std::string_view option : split(launch_options, ','))
      looser = looser.without(std::string(option));
    std::ranges::copy_if(on(hardware, problem, looser).programs, std::back_inserter(variants),
                         is_variant);
  }
  if (persistent && problem.pass < Pass::weight && bytes_moved(problem) >= kFewestBytesForWaves) {
    const Recipe any_splits = Recipe(program.options, /*is_exhaustive=*/true).without("splits");
    int64_t blocks = program.launches.back().blocks;
    for (const int waves : kWaves) {
      for (const Program& like : family(problem, enlarged(hardware, waves), any_splits).programs) {
        const Recipe recipe(like.options + in_waves(waves));
        for (Program& variant : on(hardware, problem, recipe).programs) {
          if (!is_variant(variant) || variant.launches.back().blocks <= blocks) continue;
          blocks = variant.launches.back().blocks;
          variants.push_back(std::move(variant));
        }
      }
    }
  }
  variants.resize(std::min(variants.size(), kMostVariants));
  return variants;
}

}  // namespace faltung::gpu
