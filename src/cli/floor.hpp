#pragma once

#include "cli/commands.hpp"

namespace faltung::cli {

/// The longer of the times that a problem's bytes and its multiply-adds need, at the rates that the
/// device reaches in a large copy and in a large matrix product. It measures both.
double floor_seconds(const Problem& problem, const Target& target);

}  // namespace faltung::cli
