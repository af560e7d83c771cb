// The host time that Plan::run adds to a kernel: its checks, on a plan that then does nothing.
#include <algorithm>
#include <array>
#include <cstdio>

#include "faltung/planner.hpp"
#include "support/stopwatch.hpp"

int main() {
  using namespace faltung;
  constexpr int kCalls = 100'000;
  const Problem problem = parse_problem("forward f32 c=8 k=8 in=3x3 out=1x1 kernel=3 bias=y");
  const Plan plan(problem, Device::cpu(), {}, {[](const Operands&, std::byte*, const Context&) {}});
  alignas(Layout::kFullAlignment) std::array<float, 4> memory{};

  double least = 1;
  for (int round = 0; round < 10; ++round) {
    const Stopwatch stopwatch;
    for (int i = 0; i < kCalls; ++i) plan.run({&memory, &memory, &memory, &memory});
    least = std::min(least, stopwatch.seconds() / kCalls);
  }
  std::printf("Plan::run takes %.3f us before its kernel starts\n", 1e6 * least);
}
