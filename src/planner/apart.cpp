#include "planner/apart.hpp"

#include <algorithm>

#include "backends/backend.hpp"
#include "planner/stand_in.hpp"
#include "problem/backward.hpp"
#include "problem/features.hpp"
#include "support/text.hpp"

namespace faltung {
namespace {

constexpr const char* kName = "apart";
constexpr const char* kChild = "winners";
/// A plan keeps no estimate. These stand for a pass that is bound by memory, so a kernel that does
/// both is compiled only if it comes near to being bound by memory too.
constexpr double kTimesTheFloor = 1.3;
constexpr double kLatency = 4e-6;

std::string whole_recipe() { return concat(kName, '(', kChild, ')'); }

Candidate candidate_of(const std::array<PlanPointer, 2>& passes) {
  Candidate candidate{.recipe = kChild, .solver = kName};
  std::size_t workspace_size = 0;
  for (const PlanPointer& plan : passes) {
    const auto& [vendor, deterministic, tf32, transform] = plan->traits();
    candidate.traits.vendor |= vendor;
    candidate.traits.deterministic &= deterministic;
    candidate.traits.tf32 |= tf32;
    candidate.traits.transform |= transform;
    candidate.cost += kLatency + kTimesTheFloor * bytes_moved(plan->problem()) /
                                     backend_of(plan->device()).bandwidth();
    workspace_size = std::max(workspace_size, plan->workspace_size());
  }
  const auto run = [=](const Operands& operands, std::byte* workspace, const Context& context) {
    passes[0]->run(data_operands_of(operands), {workspace, workspace_size}, context);
    passes[1]->run(weight_operands_of(operands), {workspace, workspace_size}, context);
  };
  candidate.build = [=] { return Executable{run, workspace_size}; };
  return candidate;
}

}  // namespace

bool races_its_passes(const PlanKey& key) {
  // The two plans cannot be timed on the strides of a stand-in.
  return key.measures() && is_two_passes(key.problem) && stand_in_for(key.problem) == key.problem;
}

std::array<PlanKey, 2> keys_of_passes(const PlanKey& key) {
  std::array keys{key, key};
  keys[0].problem = canonical(data_pass_of(key.problem));
  keys[1].problem = canonical(weight_pass_of(key.problem));
  return keys;
}

std::vector<Solver> solvers_against(std::span<const Solver> solvers,
                                    const std::array<PlanPointer, 2>& passes) {
  std::vector<Solver> rivals(solvers.begin(), solvers.end());
  std::erase_if(rivals, [](const Solver& each) { return each.kind == Solver::Kind::adapter; });
  const auto offer = [passes](const Request&) { return Offer{{candidate_of(passes)}}; };
  Solver apart{.name = kName, .kind = Solver::Kind::adapter, .offer = offer};
  for (const FeatureRow& row : kFeatures) apart.supports.push_back(row.feature);
  rivals.push_back(apart);
  return rivals;
}

PlanPointer plan_apart(const PlanKey& key, const std::array<PlanPointer, 2>& passes) {
  Candidate candidate = candidate_of(passes);
  candidate.recipe = whole_recipe();
  return try_build(candidate, key);
}

bool runs_apart(const Plan& plan) { return plan.recipe() == whole_recipe(); }

}  // namespace faltung
