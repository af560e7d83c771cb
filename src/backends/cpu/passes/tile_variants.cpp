#include "backends/cpu/passes/tile_variants.hpp"

#include <algorithm>

#include "backends/cpu/tiles/tiling.hpp"
#include "support/text.hpp"

namespace faltung::cpu {
namespace {

/// Twice as many gain nothing more.
constexpr std::size_t kVariants = 8;

/// They come evenly from the exhaustive list, since neighbours in it are much alike.
std::vector<Candidate> other_tilings(std::vector<Candidate> all, const std::string& recipe) {
  const std::string start = concat(recipe, kTileOption);
  std::erase_if(all, [&](const Candidate& each) { return !each.recipe.starts_with(start); });
  std::vector<Candidate> variants(std::min(kVariants, all.size()));
  for (std::size_t i = 0; i < variants.size(); ++i)
    variants[i] = std::move(all[i * all.size() / variants.size()]);
  return variants;
}

}  // namespace

std::function<Offer(const Request&)> with_tile_variants(Offer (*offer)(const Request&)) {
  return [offer](const Request& request) {
    Offer offered = offer(request);
    if (request.is_exhaustive) return offered;
    for (Candidate& candidate : offered.candidates) {
      candidate.variants = [offer, problem = request.problem, recipe = candidate.recipe] {
        return other_tilings(offer({.problem = problem, .is_exhaustive = true}).candidates, recipe);
      };
    }
    return offered;
  };
}

}  // namespace faltung::cpu
