// For adapters that have a norm go over one of the problem's tensors.
#pragma once

#include <functional>
#include <initializer_list>
#include <vector>

#include "adapters/stages.hpp"

namespace faltung {

/// A norm whose x has the sizes and the order of one operand, and that has nothing else yet.
Norm norm_over(const Problem& problem, Operand operand);

/// The one candidate of a stage that runs the norm, on `operands_of` the stage's own.
Candidate norm_pass(const Norm& norm, Device device,
                    const std::function<NormOperands(const Operands&)>& operands_of);

/// The child's candidates, each followed by the pass.
std::vector<Candidate> followed_by(const Request& request, const Problem& child,
                                   const Candidate& pass);

/// A norm takes only dense tensors. So these operands are copied, unless they are dense in the
/// order of the first, and `with_pass` is asked about the copies.
Offer offer_on_dense(const Request& request, std::initializer_list<Operand> operands,
                     std::vector<Candidate> with_pass(const Request&, const Problem&));

/// Where the second of a pair of rows starts, for a norm over the same channels.
inline void* second_row(void* rows, const Norm& norm) {
  return static_cast<std::byte*>(rows) + norm.sets() * size_of(norm.dtype_of(NormOperand::mean));
}

}  // namespace faltung
