#include "backends/gpu/families/gemm_mma/tiling.hpp"

#include <algorithm>
#include <map>

#include "backends/gpu/families/gemm_mma/access.hpp"
#include "backends/gpu/families/gemm_mma/boxes.hpp"
#include "backends/gpu/model/even_sizes.hpp"
#include "backends/gpu/model/workload.hpp"

namespace faltung::gpu::gemm {
namespace {

using kernels::GemmConfig;
using kernels::kWarpgroupRows;
using kernels::PipelineConfig;

/// A k-tile's steps are unrolled.
constexpr int kMaxChunks = 100;
constexpr int kMaxGradientSteps = 32;
constexpr int kMaxMatrices = 4;
/// The most sums in a warp's row of the product, over all its matrices.
constexpr int kMaxSums = 288;
/// The registers of a multiprocessor, divided by the threads of a warpgroup.
constexpr int kRegisters = 512;
constexpr int kMaxRegisters = 248;
/// The registers that a thread needs beyond its sums, operands and waiting loads.
constexpr int kSpareRegisters = 32;
constexpr int kMaxHeldWords = 64;
/// The part of the L1 cache that shared memory should leave to loads.
constexpr int kLoadsInFlight = 64 << 10;

struct KTile {
  std::array<int, 3> part;
  int planes;

  auto operator<=>(const KTile&) const = default;
};

/// Parts take whole rows of the window, unless one is very long.
std::set<KTile> k_tiles_of(const Lowering& lowering, int width) {
  const auto& [depth, height, columns] = lowering.axes;
  std::set<std::array<int, 3>> parts{{depth.window, height.window, columns.window}};
  for (const int rows : even_sizes(height.window, {1, 4, height.window})) {
    parts.insert({1, rows, columns.window});
  }
  for (const int length : even_sizes(columns.window, {columns.dilation > 8 ? 1 : 6, 12, 24, 48})) {
    parts.insert({1, 1, length});
  }
  const int64_t all_planes = ceil_div(lowering.source_channels, width);
  const int64_t all_chunks = all_planes * depth.window * height.window * columns.window;
  std::set<KTile> k_tiles;
  for (const auto& part : parts) {
    for (const int planes : even_sizes(all_planes, {1, 2, 4, 8, 16, 32, 64})) {
      const int64_t chunks = int64_t{planes} * part[0] * part[1] * part[2];
      if (chunks <= kMaxChunks && chunks >= std::min<int64_t>(all_chunks / 2, 4)) {
        k_tiles.insert({part, planes});
      }
    }
  }
  return k_tiles;
}

/// Returns false if the registers do not suffice.
bool share_registers(Tiling& tiling) {
  GemmConfig& gemm = tiling.gemm;
  PipelineConfig& pipeline = gemm.pipeline;
  const int warpgroups = pipeline.consumers + pipeline.producers;
  const int even =
      std::min(kRegisters / (warpgroups * tiling.resident_blocks) / 8 * 8, kMaxRegisters);
  const int sums = pipeline.matrices * gemm.columns.count / 2;
  pipeline.steps_at_once = pipeline.wgmma && sums < 64 ? std::max(4 / pipeline.matrices, 1) : 1;
  const int operands = 2 * 4 * pipeline.steps_at_once * pipeline.matrices;
  const auto wanted = static_cast<int>(round_up(sums + operands + kSpareRegisters, 8));

  int left = even;
  pipeline.consumer_registers = pipeline.producer_registers = 0;
  if (wanted > even) {
    // The assembler wants room for one product's registers even before they are handed over.
    if (!pipeline.wgmma || even < std::min(gemm.columns.count, 128) / 2 + kSpareRegisters)
      return false;
    left = (even * warpgroups - wanted * pipeline.consumers) / pipeline.producers / 8 * 8;
    pipeline.consumer_registers = wanted;
    pipeline.producer_registers = left;
  }
  pipeline.held_words = std::min(left - kSpareRegisters - 8, kMaxHeldWords);
  const bool cp_async = gemm.source.cp_async && !tiling.weight_pass();
  return pipeline.held_words >= (cp_async ? 0 : 16) &&
         pipeline.threads() * tiling.resident_blocks <= 1024;
}

/// Returns false if shared memory does not hold two stages.
bool share_memory(Tiling& tiling, const Hardware& hardware) {
  GemmConfig& gemm = tiling.gemm;
  const int room = (hardware.shared_bytes + kReservedBytes) / tiling.resident_blocks -
                   kReservedBytes - gemm.operands_start();
  const int64_t source = gemm.source.bytes();
  const int64_t operand = gemm.operand_bytes(tiling.weight_pass());
  const int64_t streaming = room / (source + operand);
  const int64_t resident = (room - tiling.k_tiles() * operand) / source;
  const bool stay = !tiling.weight_pass() && resident >= std::clamp<int64_t>(streaming, 2, 3);
  gemm.pipeline.resident_k_tiles = stay ? static_cast<int>(tiling.k_tiles()) : 0;
  gemm.pipeline.stages = static_cast<int>(
      std::min<int64_t>(stay ? resident : streaming, gemm.source.cp_async ? 6 : 4));
  // Loads into registers need room in the L1 cache while they are under way.
  const int used = tiling.resident_blocks * gemm.shared_bytes(tiling.weight_pass());
  if (gemm.pipeline.stages == 4 && !gemm.source.cp_async &&
      used > hardware.shared_bytes - kLoadsInFlight)
    --gemm.pipeline.stages;
  return gemm.pipeline.stages >= 2;
}

class Enumeration {
 public:
  Enumeration(const Problem& problem, const Lowering& lowering, const Hardware& hardware,
              const Recipe& wanted, const std::function<void(const Tiling&)>& visit)
      : lowering_(lowering),
        hardware_(hardware),
        wanted_(wanted),
        visit_(visit),
        source_(AccessWidth::of(problem, lowering.source(), lowering.source_channels)),
        target_(AccessWidth::of(problem, lowering.target(), lowering.target_channels)),
        tiling_{.problem = &problem, .lowering = &lowering},
        gemm_(tiling_.gemm) {
    gemm_.reversed = lowering.reversed;
    gemm_.accumulate = problem.accumulate && !tiling_.weight_pass();
    gemm_.source.fold = lowering.fold;
    gemm_.source.width = chunk_size(problem.dtype) / lowering.fold;
    gemm_.pipeline.wgmma = hardware.capability == 90;
    for (int a = 0; a < 3; ++a) {
      gemm_.columns.cell[a] = lowering.axes.at(a).cell;
      gemm_.period[a] = lowering.axes.at(a).period;
      gemm_.dilation[a] = lowering.axes.at(a).dilation;
    }
  }

  void run() {
    if (!allows_along_axes("cell", gemm_.columns.cell)) return;
    const std::set<KTile> k_tiles = k_tiles_of(lowering_, gemm_.source.width);
    for (const auto& [channels, count] : column_choices()) {
      if (!wanted_.allows("tile", count)) continue;
      gemm_.columns.channels = channels;
      gemm_.columns.count = count;
      for (const KTile& k_tile : k_tiles) {
        std::ranges::copy(k_tile.part, gemm_.part);
        gemm_.source.planes = k_tile.planes;
        if (!wanted_.allows("stage", int64_t{k_tile.planes} * gemm_.source.width) ||
            !allows_along_axes("stage", gemm_.part, 1)) {
          continue;
        }
        if (tiling_.weight_pass()) {
          weight_grad_pipelines();
        } else {
          gemm_.gaps = has_gaps();
          forward_pipelines();
        }
      }
    }
  }

 private:
  [[nodiscard]] bool allows_along_axes(std::string_view option, const int (&values)[3],
                                       int width_place = 0) const {
    for (int i = 0; !wanted_.allows_all() && i < spatial_rank(*tiling_.problem); ++i) {
      if (!wanted_.allows(option, values[kWidth - i], width_place + i)) return false;
    }
    return true;
  }

  /// Channels and columns. Further columns of zeros may buy wider stores.
  [[nodiscard]] std::set<std::pair<int, int>> column_choices() const {
    const int positions = lowering_.cell_positions();
    const int all = lowering_.target_channels;
    const int granule = tiling_.weight_pass() ? 8 : target_.channels_last ? target_.vector : 1;
    const int most = kMaxColumns / positions;
    std::set<std::pair<int, int>> choices;
    for (const int size : even_sizes(all, {most, 3 * most / 4, most / 2, 3 * most / 8, most / 4})) {
      const auto channels = static_cast<int>(round_up(size, granule));
      for (const int multiple : {8, tiling_.weight_pass() ? 8 : 4 * granule}) {
        const auto count =
            static_cast<int>(round_up(int64_t{positions} * channels, std::max(multiple, 8)));
        if (count <= kMaxColumns) choices.emplace(channels, count);
      }
    }
    return choices;
  }

  [[nodiscard]] bool has_gaps() const {
    bool gaps = lowering_.bundle > 1 || gemm_.chunks() % 2 != 0;
    for (int a = 0; a < 3; ++a) {
      const LoweredAxis& axis = lowering_.axes.at(a);
      const int64_t window = tiling_.parts(a) * gemm_.part[a] * (a == kWidth ? lowering_.fold : 1);
      gaps |= window * axis.cell > axis.joins;
      const int64_t reach = int64_t{axis.cells - 1} * axis.step + (axis.window - 1) * axis.dilation;
      gaps |= lowering_.reversed &&
              (axis.pad > 0 || reach - axis.pad >= tiling_.problem->axes.at(a).out);
    }
    return gaps;
  }

  void forward_pipelines() {
    for (const auto& [consumers, matrices] :
         {std::pair{1, 1}, {1, 2}, {2, 1}, {2, 2}, {2, 4}, {3, 1}, {3, 2}}) {
      gemm_.pipeline.consumers = consumers;
      gemm_.pipeline.matrices = matrices;
      if (matrices * gemm_.columns.count > kMaxSums) continue;
      for (const bool ping_pong : {false, true}) {
        gemm_.pipeline.ping_pong = ping_pong;
        if (!ping_pong || consumers > 1) boxes(gemm_.pipeline.rows());
      }
    }
  }

  void weight_grad_pipelines() {
    const int64_t matrices =
        ceil_div(int64_t{gemm_.chunks()} * chunk_size(tiling_.problem->dtype), kWarpgroupRows);
    for (const int consumers : {1, 2, 3}) {
      const auto each = static_cast<int>(ceil_div(matrices, consumers));
      if ((consumers - 1) * each >= matrices || each > kMaxMatrices ||
          each * gemm_.columns.count > kMaxSums) {
        continue;
      }
      gemm_.pipeline.consumers = consumers;
      gemm_.pipeline.matrices = each;
      for (const int capacity : {64, 128, 256, 512}) {
        if (capacity <= kMaxGradientSteps * 2 * chunk_size(tiling_.problem->dtype)) boxes(capacity);
      }
    }
  }

  void boxes(int capacity) {
    if (!wanted_.allows("tile", gemm_.pipeline.rows(), 1) ||
        !wanted_.allows("teams", gemm_.pipeline.consumers, 1)) {
      return;
    }
    std::vector<Box>& boxes = boxes_[capacity];
    if (boxes.empty()) boxes = good_boxes(*tiling_.problem, lowering_, capacity);
    for (const Box& box : boxes) {
      gemm_.samples = box.samples;
      std::ranges::copy(box.cells, gemm_.box);
      if (!allows_along_axes("box", gemm_.box) || !might_fit()) continue;
      if (tiling_.weight_pass()) {
        lay_out_target(tiling_, target_);
      } else {
        plan_stores(tiling_, target_);
      }
      for (const bool cp_async : {false, true}) {
        // f32 is rounded on its way through registers.
        if (cp_async && !(source_.channels_last && source_.vector == 8)) break;
        gemm_.source.cp_async = cp_async;
        lay_out_source(tiling_, source_);
        // A weight pass cannot be split without rounding twice, so it takes a longer way there.
        for (const bool far_channels : {false, true}) {
          gemm_.source.far_channels = gemm_.target.far_channels = far_channels;
          const bool fits = is_compact(tiling_);
          if (fits) resources();
          if (fits || !tiling_.weight_pass()) break;
        }
      }
    }
  }

  /// A first look at the source tile's size, which keeps exact sizes from overflowing.
  [[nodiscard]] bool might_fit() const {
    double bytes = 1.0 * kernels::kChunkBytes * gemm_.samples * gemm_.source.planes;
    for (int a = 0; a < 3; ++a) {
      const double reach = (gemm_.part[a] - 1.0) * gemm_.dilation[a] + 1;
      const int period = lowering_.axes.at(a).step / (a == kWidth ? lowering_.fold : 1);
      bytes *= (gemm_.box[a] - 1) * std::min<double>(period, reach) + reach;
    }
    return 2 * bytes < hardware_.shared_bytes;
  }

  void resources() {
    for (const int resident_blocks : {1, 2}) {
      tiling_.resident_blocks = resident_blocks;
      if (!share_memory(tiling_, hardware_)) return;
      for (const int producers : {1, 2}) {
        gemm_.pipeline.producers = producers;
        if (wanted_.allows("teams", producers) && wanted_.allows("teams", resident_blocks, 2) &&
            share_registers(tiling_)) {
          visit_(tiling_);
        }
      }
    }
  }

  const Lowering& lowering_;
  const Hardware& hardware_;
  const Recipe& wanted_;
  const std::function<void(const Tiling&)>& visit_;
  AccessWidth source_;
  AccessWidth target_;
  Tiling tiling_;
  GemmConfig& gemm_;
  std::map<int, std::vector<Box>> boxes_;
};

}  // namespace

void for_each_tiling(const Problem& problem, const Lowering& lowering, const Hardware& hardware,
                     const Recipe& wanted, const std::function<void(const Tiling&)>& visit) {
  Enumeration(problem, lowering, hardware, wanted, visit).run();
}

}  // namespace faltung::gpu::gemm
