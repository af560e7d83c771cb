#pragma once

#include <cstddef>

#include "faltung/policy.hpp"
#include "faltung/problem.hpp"

namespace faltung {

inline bool is_in_background(const Policy& policy) {
  return policy.search == Search::background && !policy.deterministic;
}

/// All that a plan is chosen for.
struct PlanKey {
  Problem problem;  ///< Canonical.
  Device device;
  Policy policy;
  int threads = 0;  ///< Zero where they have no say in the choice.

  static PlanKey of(const Problem& problem, Device device, const Policy& policy, int threads) {
    PlanKey key{canonical(problem), device, policy};
    if (policy.search == Search::background) key.policy.search = Search::measure;
    if (policy.deterministic) key.policy.search = Search::estimate;
    if (key.measures() && device.kind == Device::Kind::cpu) key.threads = threads;
    return key;
  }

  [[nodiscard]] bool measures() const { return policy.search != Search::estimate; }

  bool operator==(const PlanKey&) const = default;
};

/// Hashes what most often differs. Equality, which the compiler writes, decides.
struct PlanKeyHash {
  std::size_t operator()(const PlanKey& key) const {
    const Problem& problem = key.problem;
    auto hash = static_cast<std::size_t>(problem.pass);
    const auto mix = [&](auto... values) {
      ((hash = hash * 0x9e3779b97f4a7c15 + static_cast<std::size_t>(values)), ...);
    };
    mix(problem.dtype, problem.batch, problem.groups, problem.in_channels, problem.out_channels);
    for (const Axis& axis : problem.axes) mix(axis.in, axis.out, axis.kernel, axis.pad);
    mix(problem.x.channel, problem.x.outer, problem.y.channel, problem.y.outer);
    return hash;
  }
};

}  // namespace faltung
