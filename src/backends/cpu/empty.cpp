// Problems whose sums of products are all empty: what is left is the bias, or its gradient.
#include "backends/cpu/reference.hpp"

namespace faltung::cpu {

Offer offer_empty(const Request& request) { return offer_reference(request); }

}  // namespace faltung::cpu
