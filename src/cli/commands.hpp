#pragma once

#include <span>

#include "cli/table.hpp"
#include "faltung/faltung.hpp"

namespace faltung::cli {

/// Where and under which policy a command works.
struct Target {
  Device device;
  Policy policy;
  Context context;
};

/// The devices, the solvers and their libraries, or why those cannot be had.
Table info();
/// Every solver's candidates, or its reason for having none.
Table explain(const Problem& problem, const Target& target);
/// Every candidate's error against the fp64 reference.
Table check(const Problem& problem, const Target& target);
/// The same for many hard problems. It lists only the wrong candidates, or one row for all.
Table check_edge_cases(const Target& target);
/// Every candidate's time, beside the least that the device could take.
Table bench(const Problem& problem, const Target& target);
/// Plans each problem, and fails unless that stores its result. Shows progress on standard error.
Table tune(std::span<const Problem> problems, const Target& target);

}  // namespace faltung::cli
