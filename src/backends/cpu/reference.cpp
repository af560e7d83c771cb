#include "backends/cpu/reference.hpp"

#include "problem/scalars.hpp"

namespace faltung::cpu {

void reference(const Problem& problem, const Operands& operands) {
  visit_dtype(problem.dtype, [&]<class T>(T) { Reference<T>(problem, operands).run(); });
}

Offer offer_reference(const Request& request) {
  // Priced so that it is never timed beside a tuned kernel, however small the problem.
  constexpr double kSecondsPerMultiplyAdd = 5e-9;
  constexpr double kSecondsPerResult = 5e-8;
  constexpr double kHandicap = 1e-2;
  const Problem problem = request.problem;
  // The data pass searches all the padding for repeats of each element.
  if (std::ranges::any_of(problem.axes, has_vast_margin)) {
    return Offer::decline("it takes a padding mode over up to 2^20 positions");
  }
  const auto results = static_cast<double>(view(problem, written(problem)).elements());
  const auto run = [problem](const Operands& operands, std::byte*, const Context&) {
    reference(problem, operands);
  };
  return {{{.cost = kHandicap + kSecondsPerMultiplyAdd * multiply_adds(problem) +
                    kSecondsPerResult * results,
            .build = [run] { return Executable{run}; }}}};
}

}  // namespace faltung::cpu
