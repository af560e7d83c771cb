// Getting a backend's norm ready to run. There is nothing to choose, but its kernels may have to be
// compiled, and on untested hardware to be checked.
#pragma once

#include <optional>

#include "backends/norm.hpp"
#include "faltung/policy.hpp"

namespace faltung {

/// With Search::background it gives nothing while the kernels compile, unless the stream is being
/// captured. Throws Error if they fail to compile, or are off the reference.
std::optional<NormFunction> build_norm(const Norm& norm, const NormCandidate& candidate,
                                       Device device, const Policy& policy, const Context& context);

/// Returns once all the kernels that `build_norm` has asked for are compiled.
void finish_norms(const Context& context);

}  // namespace faltung
