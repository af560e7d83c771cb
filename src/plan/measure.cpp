#include "plan/measure.hpp"

#include <algorithm>

#include "core/random.hpp"

namespace faltung {
namespace {

constexpr int kTrials = 3;
/// Short plans are repeated until a trial takes this long, which hides the cost of the stopwatch.
constexpr double kTrialSeconds = 300e-6;
constexpr double kMostRepeats = 20;
/// A plan this much slower than the best so far is not tried again.
constexpr double kHopeless = 1.5;
/// A prime, so that the repeats of the random block do not line up with rows.
constexpr std::size_t kRandomElements = 16381;

}  // namespace

Testbed::Testbed(const Problem& problem, Device device, const Context& context)
    : device_(device), context_(context) {
  for (const Operand operand : kOperands) {
    member(operands_, operand) =
        add_tensor(view(problem, operand), problem.dtype, member(problem, operand).alignment);
  }
  operands_.bias = add_tensor(bias_view(problem), problem.dtype, Layout::kFullAlignment);
}

void* Testbed::add_tensor(const View& shape, DType dtype, int alignment) {
  if (shape.elements() == 0) return nullptr;
  const int64_t first = round_up(-shape.min_offset() * size_of(dtype), Layout::kFullAlignment) +
                        alignment % Layout::kFullAlignment;
  const int64_t bytes = first + (shape.max_offset() + 1) * size_of(dtype);
  const auto memory = buffers_.emplace_back(bytes, device_, context_).bytes();
  backend_of(device_).tile(random_elements(dtype, kRandomElements, buffers_.size()), memory,
                           context_);
  return memory.data() + first;
}

double Testbed::time(const Plan& plan, double time_to_beat) {
  const Buffer workspace(plan.workspace_size(), device_, context_);
  const auto trial = [&](int repeats) {
    const auto work = [&] {
      for (int i = 0; i < repeats; ++i) plan.run(operands_, workspace.bytes(), context_);
    };
    return backend_of(device_).time(work, context_) / repeats;
  };

  double best = trial(1);  // Also warms caches, and lets a vendor load its code.
  const auto repeats =
      static_cast<int>(std::clamp(kTrialSeconds / (best + 1e-9), 1.0, kMostRepeats));
  for (int i = 0; i < kTrials; ++i) {
    best = std::min(best, trial(repeats));
    if (best > kHopeless * time_to_beat) break;
  }
  return best;
}

}  // namespace faltung
