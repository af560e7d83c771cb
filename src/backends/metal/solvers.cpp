// The Metal solvers. No Apple GPU has timed them, so their estimates only put them in a plausible
// order: tuning decides.
#include <algorithm>
#include <bit>

#include "backends/metal/program.hpp"
#include "support/log.hpp"
#include "support/text.hpp"

namespace faltung::metal {
namespace {

using kernels::kThreads;
using kernels::kTileSide;
using kernels::Parameters;

constexpr double kLaunchSeconds = 2e-5;
/// Threadgroups that keep a large Apple GPU busy.
constexpr int64_t kBusyThreadgroups = 512;
/// A split of the weight pass has at least so many sites.
constexpr int64_t kShortestSplit = 1024;
/// The depthwise kernel keeps a result's sum in one chain.
constexpr int64_t kMostDepthwiseTaps = 4096;

kernels::Strides strides_for(const Layout& layout) {
  const auto& [depth, height, width] = layout.spatial;
  return {layout.outer, layout.channel, {depth, height, width}};
}

Parameters parameters_of(const Problem& problem) {
  Parameters p{
      .pass = static_cast<int>(problem.pass),
      .batch = problem.batch,
      .groups = problem.groups,
      .in_channels = problem.in_channels,
      .out_channels = problem.out_channels,
      .x = strides_for(problem.x),
      .w = strides_for(problem.w),
      .y = strides_for(problem.y),
      .has_bias = problem.bias != Bias::none ? 1 : 0,
      .bias_stride = problem.bias_stride,
      .accumulate = problem.accumulate ? 1 : 0,
      .channels_last = nearest_order(problem, target_of(problem)) == Channels::last ? 1 : 0,
      .channel_lanes = 1,
      .splits = 1};
  for (int a = 0; a < 3; ++a) {
    const auto& [in, out, kernel, stride, dilation, pad, zeros] = problem.axes.at(a);
    p.axes[a] = {in, out, kernel, stride, dilation, pad};
  }
  return p;
}

int64_t target_sites(const Problem& problem) {
  const View::Extents sizes = view(problem, target_of(problem)).sizes;
  return sizes[0] * sizes[2] * sizes[3] * sizes[4];
}

/// One launch, and for a weight pass with few jobs also one in splits. `seconds` is for a full GPU.
/// `also` is a further launch that has its jobs already.
Offer offer_launch(const Problem& problem, Launch launch, int64_t jobs, double seconds,
                   const std::optional<Launch>& also = {}) {
  const auto candidate = [&](std::vector<Launch> launches, std::string recipe, std::size_t bytes) {
    const double busy =
        std::min(1.0, static_cast<double>(launches.front().parameters.jobs) / kBusyThreadgroups);
    if (also) launches.push_back(*also);
    return Candidate{.recipe = std::move(recipe),
                     .cost = kLaunchSeconds * static_cast<double>(launches.size()) + seconds / busy,
                     .build = [dtype = problem.dtype, launches, bytes] {
                       return executable(dtype, launches, bytes);
                     }};
  };
  launch.parameters.jobs = jobs;
  Offer offer{{candidate({launch}, "", 0)}};
  const int64_t splits =
      std::min(ceil_div(kBusyThreadgroups, jobs), target_sites(problem) / kShortestSplit);
  if (problem.pass != Pass::weight || splits < 2) return offer;

  const int64_t weights = view(problem, Operand::w).elements();
  launch.parameters.splits = splits;
  launch.parameters.jobs = jobs * splits;
  Launch reduce = launch;
  reduce.kernel = "reduce_splits";
  reduce.parameters.jobs = ceil_div(weights, kThreads);
  offer.candidates.push_back(
      candidate({launch, reduce}, concat("splits=", splits), splits * weights * sizeof(float)));
  return offer;
}

Offer offer_direct(const Request& request) {
  constexpr double kMultiplyAddsPerSecond = 3e10;
  const Problem& problem = request.problem;
  const int64_t results = view(problem, written(problem)).elements();
  const double seconds =
      (multiply_adds(problem) + static_cast<double>(results)) / kMultiplyAddsPerSecond;
  if (problem.pass == Pass::weight)
    return offer_launch(problem, {"direct_weight", parameters_of(problem)}, results, seconds);
  return offer_launch(problem, {"direct", parameters_of(problem)}, ceil_div(results, kThreads),
                      seconds);
}

Offer offer_tiled(const Request& request) {
  constexpr double kMultiplyAddsPerSecond = 5e11;
  const Problem& problem = request.problem;
  const auto tiles = [](int64_t extent) { return ceil_div(extent, kTileSide); };
  const auto steps = [](int64_t terms) {
    return static_cast<double>(ceil_div(terms, kernels::kTileDepth));
  };
  const bool is_data = problem.pass == Pass::data;
  const int64_t own = is_data ? problem.in_channels : problem.out_channels;
  const int64_t summed = is_data ? problem.out_channels : problem.in_channels;
  if (std::max(own, summed) < kernels::kTileDepth)
    return Offer::decline("it takes groups with at least 16 channels on one side");
  const bool is_weight = problem.pass == Pass::weight;
  const int64_t jobs = problem.groups * tiles(own) *
                       (is_weight ? tiles(summed) * taps(problem) : tiles(target_sites(problem)));
  const double depth =
      is_weight ? steps(target_sites(problem)) : steps(summed) * static_cast<double>(taps(problem));
  const double products =
      static_cast<double>(jobs) * depth * (int{kernels::kTileDepth} * kTileSide * kTileSide);
  return offer_launch(problem, {is_weight ? "tiled_weight" : "tiled", parameters_of(problem)}, jobs,
                      products / kMultiplyAddsPerSecond);
}

Offer offer_depthwise(const Request& request) {
  constexpr double kMultiplyAddsPerSecond = 1e11;
  const Problem& problem = request.problem;
  if (problem.in_channels > 1 || problem.out_channels > 1 || taps(problem) > kMostDepthwiseTaps) {
    return Offer::decline("it takes one channel in each group, and up to 4096 taps");
  }
  const double seconds = multiply_adds(problem) / kMultiplyAddsPerSecond;
  Parameters p = parameters_of(problem);
  const Axis& width = problem.axes[kWidth];
  if (problem.pass != Pass::weight) {
    const int64_t extent = problem.pass == Pass::data ? width.in : width.out;
    const int64_t runs =
        problem.groups * (target_sites(problem) / extent) * ceil_div(extent, kernels::kRun);
    return offer_launch(problem, {"depthwise", p}, ceil_div(runs, kThreads), seconds);
  }
  // Each channel needs a thread for each of a job's taps.
  constexpr std::uint64_t kMostLanes = int{kThreads} / kernels::kTapsAtOnce;
  if (p.channels_last != 0)
    p.channel_lanes = static_cast<long>(
        std::min(std::bit_ceil(static_cast<std::uint64_t>(problem.groups)), kMostLanes));
  const int64_t jobs = ceil_div(problem.groups, p.channel_lanes) * (taps(problem) / width.kernel) *
                       ceil_div(width.kernel, kernels::kTapsAtOnce);
  return offer_launch(problem, {"depthwise_weight", p}, jobs, seconds);
}

/// The sum of no splits.
Launch zero_weights(const Problem& problem) {
  Launch launch{"reduce_splits", parameters_of(problem)};
  launch.parameters.splits = 0;
  launch.parameters.jobs = ceil_div(view(problem, Operand::w).elements(), kThreads);
  return launch;
}

/// The bias gradient, as the weight pass of a layer with one tap whose x is all ones.
Offer offer_channel_sum(const Problem& problem) {
  const View summed = view(problem, biased(problem));
  Problem sum{.pass = Pass::weight,
              .dtype = problem.dtype,
              .batch = summed.sizes[0],
              .out_channels = summed.sizes[1],
              .w = {.outer = problem.bias_stride},
              .y = member(problem, biased(problem)),
              .accumulate = problem.accumulate};
  for (int a = 0; a < 3; ++a) sum.axes.at(a).out = summed.sizes.at(2 + a);
  Launch launch{"direct_weight",
                parameters_of(sum),
                {Operand::x, Operand::bias, biased(problem), Operand::bias}};
  launch.parameters.pass = kernels::kChannelSum;
  std::optional<Launch> zeros;
  if (has_elements(problem, Operand::w)) zeros = zero_weights(problem);
  return offer_launch(sum, launch, sum.out_channels, bytes_moved(problem) / backend().bandwidth(),
                      zeros);
}

/// With empty sums, the general kernels write zeros or the bias.
Offer offer_empty(const Request& request) {
  const Problem& problem = request.problem;
  if (problem.pass == Pass::weight && problem.bias != Bias::none) return offer_channel_sum(problem);
  const bool writes = has_elements(problem, written(problem));
  if (writes && problem.pass != Pass::weight) return offer_direct(request);
  const auto launches = writes ? std::vector{zero_weights(problem)} : std::vector<Launch>();
  return {{{.cost = kLaunchSeconds, .build = [=] { return executable(problem.dtype, launches); }}}};
}

}  // namespace

Launch copy_launch(const Copy& copy) {
  Problem problem{.batch = copy.sizes[0],
                  .out_channels = copy.sizes[1],
                  .x = copy.from,
                  .y = copy.to,
                  .accumulate = copy.accumulate};
  for (int a = 0; a < 3; ++a) problem.axes.at(a).out = copy.sizes.at(2 + a);
  Launch launch{"copy_elements", parameters_of(problem)};
  launch.parameters.jobs = ceil_div(View{copy.sizes}.elements(), kThreads);
  return launch;
}

std::vector<Solver> solvers() {
  if (!is_switched_on("FALTUNG_METAL")) return {};
  using enum Feature;
  std::vector<Solver> list{
      {.name = "metal.depthwise", .offer = offer_depthwise, .supports = {bias, accumulate}},
      {.name = "metal.tiled", .offer = offer_tiled, .supports = {bias, accumulate}},
      {.name = "metal.direct", .offer = offer_direct, .supports = {bias, accumulate}},
      {.name = "metal.empty",
       .kind = Solver::Kind::empty,
       .offer = offer_empty,
       .supports = {bias, bias_gradient, accumulate}},
  };
  for (Solver& solver : list) {
    solver.device = Device::Kind::metal;
    solver.offer = [offer = solver.offer](const Request& request) {
      return request.problem.dtype == DType::f64 ? Offer::decline("Metal has no f64")
                                                 : offer(request);
    };
  }
  return list;
}

}  // namespace faltung::metal
