// The solver `cuda.empty`, for problems whose sums of products are all empty. What is left is to
// write zeros or the bias, and to sum channels for the bias gradient. The bias adapter runs its
// passes through it.
#include <algorithm>
#include <bit>

#include "backends/gpu/codegen/split_k.hpp"
#include "backends/gpu/families/elementwise/walk.hpp"
#include "backends/gpu/solvers.hpp"
#include "support/text.hpp"

namespace faltung::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kBlocksPerMultiprocessor = 8;
/// A thread of the channel sum takes at least this many packs.
constexpr int64_t kMinSteps = 8;

/// Appends what writes or adds the bias, or zero, to the pass's own operand.
void add_fill(Program& program, const Problem& problem, const Hardware& hardware) {
  const Operand target = written(problem);
  const View shape = view(problem, target);
  const bool bias = problem.bias != Bias::none && problem.pass != Pass::weight;
  if (shape.elements() == 0 || (problem.accumulate && !bias)) return;

  Walker walker({shape.sizes, {0, bias ? 1 : 0, 0, 0, 0}}, shape.strides, &kernels::Walk::to);
  const int run =
      walker.longest_run(&kernels::Walk::to, problem.dtype, member(problem, target).alignment);
  walker.take_runs(run);
  const std::string config = concat(walker.config(), ", ", run, ", ", std::boolalpha,
                                    walker.walk().from[4] != 0, ", &Pointers::", to_string(target));
  program.launches.push_back(
      {.source = instantiate(
           {"families/elementwise/kernel.cuh", "fill", "FillArguments", problem.dtype, config}),
       .blocks = ceil_div(walker.walk().count, kThreads),
       .threads = kThreads,
       .arguments = as_bytes(kernels::FillArguments{
           walker.walk(), {problem.bias_stride, bias, problem.accumulate}})});
  program.cost += kLaunchSeconds + bytes_moved(problem) / hardware.bandwidth;
}

/// How the bias gradient's sums are shared out.
class ChannelSum {
 public:
  explicit ChannelSum(const Problem& problem)
      : problem_(problem),
        across_(nearest_order(problem, biased(problem)) == Channels::last),
        walker_(one_channel(problem), {}, &kernels::Walk::from) {
    const Layout& layout = member(problem, biased(problem));
    const int most = layout.alignment / size_of(problem.dtype);
    if (across_) {
      const auto& [depth, height, width] = layout.spatial;
      const int64_t multiples = channels() | layout.outer | depth | height | width;
      run_ = layout.channel == 1 ? dividing_power_of_two(multiples, most) : 1;
      const auto packs = static_cast<std::uint64_t>(channels() / run_);
      channel_lanes_ = static_cast<int>(std::min<std::uint64_t>(std::bit_ceil(packs), 16));
    } else {
      run_ = dividing_power_of_two(
          layout.channel,
          walker_.longest_run(&kernels::Walk::from, problem.dtype, layout.alignment));
      walker_.take_runs(run_);
    }
  }

  [[nodiscard]] int64_t useful_splits(const Hardware& hardware) const {
    const int64_t lanes = kThreads / channel_lanes_;
    return std::min(ceil_div(kBlocksPerMultiprocessor * hardware.multiprocessors, blocks()),
                    ceil_div(walker_.walk().count, kMinSteps * lanes));
  }

  void add_to(Program& program, int64_t splits, const Hardware& hardware) const {
    const Operand source = biased(problem_);
    const kernels::ChannelSumArguments arguments{.walk = walker_.walk(),
                                                 .channels = channels(),
                                                 .channel_stride = member(problem_, source).channel,
                                                 .bias_stride = problem_.bias_stride,
                                                 .channel_lanes = channel_lanes_,
                                                 .splits = static_cast<int>(splits),
                                                 .accumulate = problem_.accumulate};
    const std::string config = concat(walker_.config(), ", ", run_, ", ", std::boolalpha, across_,
                                      ", &Pointers::", to_string(source));
    program.launches.push_back(
        {.source = instantiate({"families/elementwise/kernel.cuh", "channel_sum",
                                "ChannelSumArguments", problem_.dtype, config}),
         .blocks = blocks() * splits,
         .threads = kThreads,
         .shared_bytes = kThreads * sum_size(problem_.dtype),
         .arguments = as_bytes(arguments)});
    const double busy =
        std::min(1.0, static_cast<double>(blocks() * splits) /
                          static_cast<double>(kBlocksPerMultiprocessor * hardware.multiprocessors));
    program.cost += kLaunchSeconds + bytes_moved(problem_) / (busy * hardware.bandwidth);
    if (splits == 1) return;
    add_split_k_reduction(program, problem_, splits);
    program.cost += kLaunchSeconds;
  }

 private:
  static View one_channel(const Problem& problem) {
    View shape = view(problem, biased(problem));
    shape.sizes[1] = 1;
    return shape;
  }
  [[nodiscard]] int64_t channels() const { return view(problem_, Operand::bias).elements(); }
  [[nodiscard]] int64_t blocks() const {
    return ceil_div(channels(), across_ ? channel_lanes_ * run_ : 1);
  }

  Problem problem_;
  bool across_;
  Walker walker_;
  int run_ = 1;
  int channel_lanes_ = 1;
};

}  // namespace

ProgramOffer offer_elementwise(const Problem& problem, const Hardware& hardware,
                               const Recipe& /*wanted*/) {
  Program whole;
  add_fill(whole, problem, hardware);
  if (problem.pass != Pass::weight || problem.bias == Bias::none) return {{whole}};

  // The partial sums would hold the weights too, if there were any.
  const ChannelSum sum(problem);
  const int64_t splits =
      view(problem, Operand::w).elements() == 0 ? sum.useful_splits(hardware) : 1;
  ProgramOffer offered{{whole}};
  sum.add_to(offered.programs.front(), 1, hardware);
  if (splits > 1) {
    sum.add_to(offered.programs.emplace_back(Program{.options = concat("splits=", splits)}), splits,
               hardware);
  }
  return offered;
}

}  // namespace faltung::gpu
