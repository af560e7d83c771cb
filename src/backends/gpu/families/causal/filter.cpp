#include "backends/gpu/families/causal/filter.hpp"

#include <algorithm>
#include <tuple>

#include "backends/gpu/codegen/literal.hpp"

namespace faltung::gpu {

std::string CausalFilter::refusal() const {
  // Kernels count positions, channels and blocks in 32 bits.
  constexpr int64_t kLargestExtent = 1 << 30;
  if (std::max({problem.batch, problem.groups, length}) > kLargestExtent) {
    return "it takes extents up to 2^30";
  }
  return std::string(refusal_of_causal_family(problem));
}

kernels::ActivationKind CausalFilter::activation() const {
  return problem.pass == Pass::backward
             ? static_cast<kernels::ActivationKind>(problem.activation.kind)
             : kernels::ActivationKind::none;
}

int CausalFilter::pack_of(Operand operand, bool of_channels, int most) const {
  if (!has(operand)) return most;
  const Layout layout = layout_of(problem, operand);
  const auto [inner, other] = of_channels ? std::pair(layout.channel, layout.spatial[kWidth])
                                          : std::pair(layout.spatial[kWidth], layout.channel);
  if (inner != 1) return 1;
  return dividing_power_of_two(layout.outer | other | (of_channels ? problem.groups : 0),
                               std::min(most, layout.alignment / size_of(problem.dtype)));
}

kernels::CausalArguments CausalFilter::arguments() const {
  const auto rows = [&](Operand operand) {
    const Layout layout = layout_of(problem, operand);
    const bool is_filter = operand == Operand::w || operand == Operand::dw;
    return kernels::Rows{layout.outer, is_filter ? layout.outer : layout.channel,
                         layout.spatial[kWidth]};
  };
  kernels::EpilogueArguments epilogue = device_problem(problem).epilogue;
  epilogue.bias &= problem.pass != Pass::weight;
  return {.x = rows(Operand::x),
          .w = rows(Operand::w),
          .y = rows(Operand::y),
          .history = rows(Operand::history),
          .dx = rows(to.x),
          .dw = rows(to.w),
          .dhistory = rows(to.history),
          .db_stride = layout_of(problem, to.bias).channel,
          .epilogue = epilogue,
          .batch = static_cast<int>(problem.batch),
          .channels = static_cast<int>(problem.groups),
          .length = static_cast<int>(length),
          .taps = static_cast<int>(taps),
          .segments = static_cast<int>(std::max<int64_t>(problem.segments, 1)),
          .has_history = problem.history && problem.pass != Pass::data,
          .has_dw = has(to.w),
          .has_db = has(to.bias)};
}

void CausalFilter::count_traffic(Workload& work, const kernels::CausalArguments& arguments) const {
  work.count_bytes(problem);
  if (problem.pass == Pass::backward) work.bytes += work.written_bytes;
  if (sums_taps()) {
    work.partial_bytes = static_cast<double>(arguments.parts * (taps + 1) * problem.groups *
                                             sum_size(problem.dtype));
  }
}

void CausalFilter::finish(Program& program, const kernels::CausalArguments& arguments) const {
  const auto add = [&](std::string_view function, const std::string& parameter, int64_t threads) {
    program.launches.push_back(
        {.source = instantiate({"families/causal/small_kernels.cuh", function, "CausalArguments",
                                problem.dtype, parameter}),
         .blocks = ceil_div(threads, kernels::kCausalThreads),
         .threads = kernels::kCausalThreads,
         .arguments = as_bytes(arguments)});
  };
  program.sweeps = false;
  if (sums_taps()) {
    const int64_t sums = (taps + 1) * problem.groups;
    add("causal_reduce", kernels::literal(problem.pass == Pass::backward), sums);
    program.launches.back().waits_itself = true;
    program.workspace_size = arguments.parts * sums * sum_size(problem.dtype);
  }
  if (has(to.history)) {
    add("causal_history", kernels::literal(activation()), view(problem, to.history).elements());
    program.cost += kLaunchSeconds;
  }
}

void add_unless_twin(Program program, std::vector<Program>& programs) {
  const auto main_launch = [](const Program& each) {
    return std::tie(each.launches.front().source, each.launches.front().blocks);
  };
  if (programs.empty() || main_launch(programs.back()) != main_launch(program))
    programs.push_back(std::move(program));
}

}  // namespace faltung::gpu
