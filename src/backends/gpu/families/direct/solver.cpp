// The solver for kernel.cuh. It takes every problem, and always has a program that needs no
// workspace.
#include <algorithm>

#include "backends/gpu/codegen/split_k.hpp"
#include "backends/gpu/families/direct/config.hpp"
#include "backends/gpu/solvers.hpp"
#include "support/text.hpp"

namespace faltung::gpu {
namespace {

constexpr int kThreads = 256;
/// Instructions for each multiply-add, for each tap's addresses, and for each index taken apart.
constexpr double kInstructions = 25;
constexpr double kTapInstructions = 120;
constexpr double kWeightInstructions = 150;
/// The threads that keep one multiprocessor busy.
constexpr int64_t kBusyThreads = 1024;

double seconds(double instructions, int64_t threads, const Hardware& hardware) {
  const double busy =
      std::min(1.0, static_cast<double>(threads) /
                        static_cast<double>(kBusyThreads * hardware.multiprocessors));
  return 2 * kLaunchSeconds + instructions / (busy * hardware.issue_rate());
}

Program activation_program(const Problem& problem, const Hardware& hardware) {
  const Operand target = written(problem);
  const int64_t elements = view(problem, target).elements();
  const std::string config = concat(std::boolalpha, problem.pass == Pass::forward, ", ",
                                    nearest_order(problem, target) == Channels::last);
  const double instructions =
      kInstructions * multiply_adds(problem) +
      (kTapInstructions * static_cast<double>(taps(problem)) + kWeightInstructions) *
          static_cast<double>(elements);
  return {.cost = seconds(instructions, elements, hardware),
          .launches = {{.source = instantiate({"families/direct/kernel.cuh", "direct",
                                               "DeviceProblem", problem.dtype, config, 512}),
                        .blocks = ceil_div(elements, kThreads),
                        .threads = kThreads,
                        .arguments = as_bytes(device_problem(problem))}}};
}

Program weight_program(const Problem& problem, int64_t splits, const Hardware& hardware) {
  const kernels::DirectWeightArguments arguments{device_problem(problem), static_cast<int>(splits)};
  const int64_t blocks = std::min<int64_t>(arguments.problem.weights() * splits, kMaxBlocks);
  Program program{
      .options = concat("splits=", splits),
      .cost = seconds(kWeightInstructions * multiply_adds(problem), blocks * kThreads, hardware),
      .launches = {{.source = instantiate({"families/direct/kernel.cuh", "direct_weight",
                                           "DirectWeightArguments", problem.dtype, "", 512}),
                    .blocks = blocks,
                    .threads = kThreads,
                    .shared_bytes = kThreads * sum_size(problem.dtype),
                    .arguments = as_bytes(arguments)}}};
  if (splits > 1) add_split_k_reduction(program, problem, splits);
  return program;
}

}  // namespace

ProgramOffer offer_direct(const Problem& problem, const Hardware& hardware,
                          const Recipe& /*wanted*/) {
  if (problem.pass != Pass::weight) return {{activation_program(problem, hardware)}};

  Problem weights_alone = problem;
  weights_alone.bias = Bias::none;
  const kernels::DeviceProblem sizes = device_problem(problem);
  const int64_t splits =
      std::min(ceil_div(kBusyThreads * hardware.multiprocessors, sizes.weights() * kThreads),
               ceil_div(sizes.positions(), 4LL * kThreads));
  ProgramOffer offered{{weight_program(weights_alone, 1, hardware)}};
  if (splits > 1) offered.programs.push_back(weight_program(weights_alone, splits, hardware));
  if (problem.bias == Bias::none) return offered;

  // The bias gradient is a pass of its own, in a form that needs no workspace.
  const Program bias =
      offer_elementwise(canonical(bias_alone(problem)), hardware, Recipe()).programs.front();
  for (Program& program : offered.programs) {
    program.launches.push_back(bias.launches.front());
    program.cost += bias.cost;
  }
  return offered;
}

}  // namespace faltung::gpu
