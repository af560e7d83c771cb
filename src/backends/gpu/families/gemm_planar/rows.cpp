#include "backends/gpu/families/gemm_planar/rows.hpp"

#include <algorithm>
#include <array>

#include "backends/gpu/codegen/mapping.hpp"
#include "backends/gpu/model/workload.hpp"
#include "problem/merging.hpp"

namespace faltung::gpu::planar {
namespace {

using kernels::kChunkBytes;
using kernels::RowRoute;
using kernels::RowTile;

/// With fewer, nearly all of each product is wasted.
constexpr int kFewestChannels = 8;
constexpr int kLongestStride = 8;
constexpr int64_t kMostElements = 1 << 17;
/// A run may start this far into its line, and needs a chunk between its end and the next line.
constexpr int kRunSlack = 3 * kChunkBytes;

/// The cycles for which a warp's load occupies shared memory. Wide accesses are served a half or a
/// quarter of the warp at a time.
int load_cycles(const Lanes& lanes, int access_bytes, int64_t channel_pitch) {
  const int words = std::max(access_bytes / 4, 1);
  std::array<int, kBanks> uses{};
  for (int lane = 0; lane < kWarp / words; ++lane) {
    const int channel = lanes.channels_first ? lane % 4 : lane / 4;
    const int place = lanes.channels_first ? lane / 4 : lane % 4;
    ++uses.at((channel * channel_pitch + int64_t{place} * lanes.step_bytes) / 4 % kBanks);
  }
  return words * std::ranges::max(uses);
}

/// The shortest that meets in the banks least, among `least` and whole chunks more.
int best_pitch(const Lanes& lanes, int access_bytes, int64_t least) {
  const int ideal = std::max(access_bytes / 4, 1);
  int64_t best = least;
  int fewest = load_cycles(lanes, access_bytes, least);
  for (int64_t pitch = least + kChunkBytes; pitch < least + int64_t{4} * kBanks && fewest > ideal;
       pitch += kChunkBytes) {
    if (const int cycles = load_cycles(lanes, access_bytes, pitch); cycles < fewest)
      fewest = cycles, best = pitch;
  }
  return static_cast<int>(best);
}

kernels::Edges edges_of(const Starts& starts, int64_t extent, int gap, int lead) {
  const auto clamped = [](int64_t place) {
    return static_cast<int>(std::clamp(place, int64_t{0}, kMostElements));
  };
  return {clamped(starts.least < 0 ? ceil_div(lead - starts.least, gap) : 0),
          clamped(ceil_div(extent + lead - starts.most, gap))};
}

/// Whether each plane is one run, and rounding a run out to chunks stays within the tensor.
bool has_runs(const Problem& problem) {
  const Operand operand = source_of(problem);
  const auto [sizes, strides] = view(problem, operand);
  const auto& [depth, height, width] = problem.axes;
  int64_t end = 1;
  for (int i = 0; i < 5; ++i) end += (sizes.at(i) - 1) * strides.at(i);
  const auto far = [](const Axis& axis) {
    return 1.0 * (axis.in + axis.out * axis.stride + span(axis) + std::abs(axis.pad));
  };
  return (sizes[3] == 1 || strides[3] == sizes[4]) && std::ranges::min(strides) >= 0 &&
         member(problem, operand).alignment >= kChunkBytes &&
         end * size_of(problem.dtype) % kChunkBytes == 0 &&
         far(height) * far(width) < kMaxCount / 2;
}

}  // namespace

std::string refusal(const Problem& problem) {
  if (problem.dtype == DType::f64) return "it does not take f64";
  if (std::max(problem.in_channels, problem.out_channels) < kFewestChannels ||
      (problem.groups > 1 && std::min(problem.in_channels, problem.out_channels) < kFewestChannels))
    return "it needs 8 channels on one side, and with groups on both";
  for (const Operand operand : {Operand::x, Operand::y}) {
    const View shape = view(problem, operand);
    if (shape.strides[4] != 1 && shape.sizes[4] > 1) return "x and y must be channels-first";
    if (std::abs(shape.strides[1]) > kMaxCount || shape.sizes[1] > kMaxCount ||
        shape.elements() / shape.sizes[1] > kMaxCount) {
      return "it counts channels, positions and the stride between channels up to 2^28";
    }
  }
  if (view(problem, Operand::w).elements() > kMaxCount) return "it counts weights up to 2^28";
  for (const Axis& axis : problem.axes) {
    if (axis.stride > kLongestStride) return "it takes strides up to 8";
    if (std::max({span(axis), std::abs(axis.pad), axis.out * axis.stride}) > kMaxCount)
      return "it counts a window and its padding up to 2^28";
  }
  return {};
}

int vector_of(const Problem& problem, Operand operand) {
  const auto [sizes, strides] = view(problem, operand);
  return dividing_power_of_two(
      strides[0] | strides[1] | strides[2] | strides[3] | sizes[4],
      std::min(member(problem, operand).alignment, kChunkBytes) / size_of(problem.dtype));
}

Source::Source(const Problem& problem)
    : shape_(view(problem, source_of(problem))),
      element_bytes_(size_of(problem.dtype)),
      group_channels_(shape_.sizes[1] / problem.groups),
      mapping_(mapping_of(problem, source_of(problem), Channels::first)),
      has_runs_(has_runs(problem)) {
  const auto& [depth, height, width] = problem.axes;
  misses_slices_ =
      problem.pass == Pass::data ? !is_plain(depth) : depth.pad > 0 || trailing_pad(depth) > 0;
  const bool has_rows = height.in > 1 || !is_plain(height);
  run_steps_ =
      shape_.strides[0] | shape_.strides[1] | shape_.strides[2] | (has_rows ? shape_.sizes[4] : 0);
}

double Source::share_inside(int channels) const {
  return 1.0 * group_channels_ / round_up(group_channels_, channels);
}

std::optional<SourceTile> Source::by_rows(const RowDemand& demand, int64_t rows, int64_t columns,
                                          int64_t boxes) const {
  const int chunk = kChunkBytes / element_bytes_;
  const Starts& widths = demand.widths;
  const bool keeps_to_group =
      group_channels_ == shape_.sizes[1] || group_channels_ % demand.channels == 0;
  const auto lead = static_cast<int>(floor_mod(widths.first, chunk));
  const int access =
      dividing_power_of_two(demand.lanes.step_bytes | demand.lanes.other_bytes, kChunkBytes);
  if (!mapping_ || widths.bits % chunk != 0 || !(keeps_to_group || demand.may_pass_group) ||
      rows > kernels::kWarpgroupThreads || lead + columns > TensorMapping::kLongestBox) {
    return {};
  }
  const int pitch =
      best_pitch(demand.lanes, access, round_up(lead + columns, chunk) * element_bytes_);
  const int box = pitch / element_bytes_;
  if (box > TensorMapping::kLongestBox) return {};

  // Zeros lie before the first box of a row, and after its last.
  const int64_t outside = std::max<int64_t>(lead - widths.first, 0) +
                          std::max<int64_t>(widths.most - lead + box - width(), 0);
  const double inside = share_inside(demand.channels) * std::max(box - 1.0 * outside / boxes, 0.0);
  const double lines = 1.0 * rows * demand.channels;
  return SourceTile{.tile = {.channels = demand.channels,
                             .rows = static_cast<int>(rows),
                             .pitches = {pitch, pitch * demand.channels},
                             .access_bytes = access},
                    .lead = lead,
                    .load_cycles = 1.0 * load_cycles(demand.lanes, access, pitch),
                    .fill = {.cached_bytes = lines * (inside * element_bytes_ + kSectorBytes / 2.0),
                             .shared_bytes = lines * pitch,
                             .boxes = 1.0 * rows,
                             .lines = lines * ceil_div(pitch, kCacheLineBytes),
                             .zero_chunks = lines * (box - inside) / chunk}};
}

std::optional<SourceTile> Source::by_runs(const RowDemand& demand, int64_t elements, int64_t planes,
                                          bool has_one_row) const {
  const auto& [sizes, strides] = shape_;
  if (!has_runs_ || planes * demand.channels > kernels::kWarpgroupThreads ||
      elements > kMostElements / demand.channels) {
    return {};
  }
  const int64_t steps = run_steps_ | demand.widths.bits;
  const int access = dividing_power_of_two(
      steps * element_bytes_ | demand.lanes.step_bytes | demand.lanes.other_bytes, kChunkBytes);
  const auto lead = static_cast<int>(floor_mod(demand.widths.first, access / element_bytes_));
  // Each channel must lie within a chunk as it does in the tensor.
  const int64_t least = round_up((lead + elements) * element_bytes_ + kRunSlack, kChunkBytes) +
                        strides[1] * element_bytes_ % kChunkBytes;
  const int pitch = best_pitch(demand.lanes, access, least);
  const double channels = share_inside(demand.channels) * demand.channels;
  const double runs = channels * std::min(1.0 * planes, 1 + 1.0 * elements / plane());
  const double bytes =
      channels * std::min(elements, planes * plane()) * element_bytes_ + runs * kChunkBytes;
  SourceTile laid{
      .tile = {.route = RowRoute::runs,
               .channels = demand.channels,
               .pitches = {pitch, has_one_row ? 0
                                              : static_cast<int>(demand.row_gap * width() *
                                                                 element_bytes_)},
               .access_bytes = access,
               .row_edges = edges_of(demand.heights, sizes[3], demand.row_gap, 0),
               .column_edges = edges_of(demand.widths, width(), 1, lead)},
      .lead = lead,
      .load_cycles = 1.0 * load_cycles(demand.lanes, access, pitch),
      .fill = {.cached_bytes = bytes, .shared_bytes = bytes, .runs = runs}};
  if (misses_slices_) laid.tile.row_edges = {.from = 0};
  return laid;
}

TensorMapping Source::mapping(const RowTile& tile) const {
  TensorMapping mapped = mapping_.value();
  mapped.box = {static_cast<std::uint32_t>(tile.pitches.channel / element_bytes_), 1, 1,
                static_cast<std::uint32_t>(tile.channels), 1};
  mapped.swizzled = false;
  mapped.rounds_to_tf32 = true;
  return mapped;
}

}  // namespace faltung::gpu::planar
