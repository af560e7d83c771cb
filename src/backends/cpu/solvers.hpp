// The CPU's own solvers.
#pragma once

#include "faltung/solver.hpp"

namespace faltung::cpu {

Offer offer_gemm(const Request& request);
Offer offer_gemm_weight(const Request& request);
Offer offer_depthwise(const Request& request);
Offer offer_depthwise_weight(const Request& request);
Offer offer_causal(const Request& request);
Offer offer_winograd(const Request& request);
Offer offer_winograd_weight(const Request& request);
Offer offer_empty(const Request& request);

}  // namespace faltung::cpu
