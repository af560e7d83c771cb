// What the cost models share. A model has a struct of Counts, which say what a program does, a
// struct of Costs, which holds only doubles, and `seconds(counts, hardware, costs)`. The costs for
// an architecture lie in a table of their own, which bench/fit_costs.cpp fits to timings.
#pragma once

#include <cmath>
#include <cstring>

#include "backends/gpu/codegen/program.hpp"

namespace faltung::gpu {

/// A maximum that still feels the lesser terms, as imperfect overlap does.
template <class... Terms>
double smooth_max(Terms... terms) {
  return std::cbrt(((terms * terms * terms) + ...));
}

/// The same with sixth powers, for work that overlaps almost perfectly.
template <class... Terms>
double sharper_max(Terms... terms) {
  return std::sqrt(smooth_max((terms * terms)...));
}

/// The cycles in which a plain copy moves so many bytes.
inline double copy_cycles(double bytes, const Hardware& hardware) {
  return bytes / hardware.bandwidth * hardware.clock;
}

/// The cycles of the launches around a product: one that packs an operand, and one that reduces the
/// partial sums.
template <class Counts, class Costs>
double weight_launch_cycles(const Counts& counts, const Costs& costs) {
  double cycles = 0;
  if (counts.packed_bytes > 0) cycles += costs.packing + costs.packed_byte * counts.packed_bytes;
  if (counts.partial_bytes > 0) {
    cycles += costs.reducing + costs.partial_byte * counts.partial_bytes +
              costs.scattered_weight * counts.scattered_weights;
  }
  return cycles;
}

/// What Program::estimate holds.
template <class Costs, class Counts>
struct Estimate {
  Counts counts;

  double operator()(const Hardware& hardware, std::span<const double> table) const {
    if (table.size_bytes() != sizeof(Costs)) throw Error("the table is for another cost model");
    Costs costs{};
    std::memcpy(&costs, table.data(), sizeof(costs));
    return seconds(counts, hardware, costs);
  }
};

template <class Costs, class Counts>
Estimate<Costs, Counts> estimate_of(const Counts& counts) {
  return {counts};
}

}  // namespace faltung::gpu
