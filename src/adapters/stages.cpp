#include "adapters/stages.hpp"

#include <algorithm>

#include "adapters/adapters.hpp"

namespace faltung {
namespace {

/// It has no trait that the model lacks, so the model's traits hold for both.
const Candidate* companion(const Candidate& model, const std::vector<Candidate>& candidates) {
  if (const Candidate* same = counterpart(model, candidates)) return same;
  const auto plain = std::ranges::find(candidates, Traits{}, &Candidate::traits);
  return plain == candidates.end() ? nullptr : &*plain;
}

/// Each of these stages has one candidate.
std::optional<Executable> build(const std::vector<Stage>& stages, std::size_t own_bytes) {
  std::vector<std::pair<Executable, decltype(Stage::operands)>> built;
  std::size_t most = 0;
  for (const auto& [candidates, operands] : stages) {
    std::optional<Executable> executable = candidates.front().build();
    if (!executable) return std::nullopt;
    most = std::max(most, executable->workspace_size);
    built.emplace_back(*std::move(executable), operands);
  }
  const auto run = [built, own_bytes](const Operands& outer, std::byte* workspace,
                                      const Context& context) {
    for (const auto& [executable, operands] : built) {
      executable.run(operands(outer, workspace), workspace + own_bytes, context);
    }
  };
  return Executable{run, own_bytes + most};
}

}  // namespace

Offer offer_stages(const Request& request, const std::vector<Stage>& stages, std::size_t leading,
                   std::size_t own_bytes) {
  if (own_bytes > request.max_workspace) {
    return Offer::decline("its copies would not fit in the workspace");
  }
  Offer offer = Offer::decline("no solver takes one of its parts");
  for (const Candidate& model : stages[leading].candidates) {
    Candidate whole = model;
    std::vector<Stage> chosen;
    for (const Stage& stage : stages) {
      const bool leads = &stage == &stages[leading];
      const Candidate* const part = leads ? &model : companion(model, stage.candidates);
      if (part == nullptr) break;
      chosen.push_back({{*part}, stage.operands});
      whole.cost += leads ? 0 : part->cost;
      whole.compiles |= part->compiles;
    }
    if (chosen.size() < stages.size()) continue;
    whole.build = [chosen, own_bytes] { return build(chosen, own_bytes); };
    offer.candidates.push_back(std::move(whole));
  }
  return offer;
}

const Candidate* counterpart(const Candidate& model, const std::vector<Candidate>& candidates) {
  const Candidate* found = nullptr;
  for (const Candidate& candidate : candidates) {
    if (candidate.solver != model.solver || candidate.traits != model.traits) continue;
    if (found == nullptr || candidate.recipe == model.recipe) found = &candidate;
  }
  return found;
}

Candidate gathering(const Gather& gather, Device device) {
  Backend& backend = backend_of(device);
  const auto bytes = static_cast<double>(View{gather.sizes}.elements() * size_of(gather.dtype));
  return {.cost = kPassLatency + 2 * bytes / backend.bandwidth(),
          .build = [&backend, gather] { return backend.build_gather(gather); }};
}

}  // namespace faltung
