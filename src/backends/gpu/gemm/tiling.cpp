#include "backends/gpu/gemm/tiling.hpp"

#include <algorithm>
#include <map>

#include "backends/gpu/estimate.hpp"
#include "backends/gpu/gemm/access.hpp"
#include "backends/gpu/gemm/boxes.hpp"
#include "backends/gpu/shares.hpp"

namespace faltung::gpu::gemm {
namespace {

using kernels::Crew;
using kernels::Gemm;
using kernels::kTeamRows;

/// A stage's steps are unrolled.
constexpr int kMostChunks = 100;
constexpr int kMostGradientSteps = 32;
constexpr int kMostMatrices = 4;
/// The most sums in a warp's row of the product, over all its matrices.
constexpr int kMostSums = 288;
/// Of all the teams in a multiprocessor, for one thread of each.
constexpr int kRegisters = 512;
constexpr int kMostRegisters = 248;
/// Beyond the sums, the operands and the units held.
constexpr int kSpareRegisters = 32;
constexpr int kMostHeldWords = 64;
/// The part of the L1 cache that shared memory should leave to loads.
constexpr int kLoadsInFlight = 64 << 10;

struct Stage {
  std::array<int, 3> part;
  int planes;

  auto operator<=>(const Stage&) const = default;
};

/// Parts take whole rows of the window, unless one is very long.
std::set<Stage> stages_of(const Lowering& lowering, int width) {
  const auto& [depth, height, columns] = lowering.axes;
  std::set<std::array<int, 3>> parts{{depth.window, height.window, columns.window}};
  for (const int rows : shares_of(height.window, {1, 4, height.window})) {
    parts.insert({1, rows, columns.window});
  }
  for (const int length : shares_of(columns.window, {columns.dilation > 8 ? 1 : 6, 12, 24, 48})) {
    parts.insert({1, 1, length});
  }
  const int64_t all_planes = ceil_div(lowering.source_channels, width);
  const int64_t all_chunks = all_planes * depth.window * height.window * columns.window;
  std::set<Stage> stages;
  for (const auto& part : parts) {
    for (const int planes : shares_of(all_planes, {1, 2, 4, 8, 16, 32, 64})) {
      const int64_t chunks = int64_t{planes} * part[0] * part[1] * part[2];
      if (chunks <= kMostChunks && chunks >= std::min<int64_t>(all_chunks / 2, 4)) {
        stages.insert({part, planes});
      }
    }
  }
  return stages;
}

/// Returns false if the registers do not suffice.
bool share_registers(Tiling& tiling) {
  Gemm& gemm = tiling.gemm;
  Crew& crew = gemm.crew;
  const int teams = crew.consumers + crew.producers;
  const int even = std::min(kRegisters / (teams * tiling.resident_blocks) / 8 * 8, kMostRegisters);
  const int sums = crew.matrices * gemm.columns.count / 2;
  crew.steps_at_once = crew.warpgroups && sums < 64 ? std::max(4 / crew.matrices, 1) : 1;
  const int operands = 2 * 4 * crew.steps_at_once * crew.matrices;
  const auto wanted = static_cast<int>(round_up(sums + operands + kSpareRegisters, 8));

  int left = even;
  crew.consumer_registers = crew.producer_registers = 0;
  if (wanted > even) {
    // The assembler wants room for one product's registers even before they are handed over.
    if (!crew.warpgroups || even < std::min(gemm.columns.count, 128) / 2 + kSpareRegisters)
      return false;
    left = (even * teams - wanted * crew.consumers) / crew.producers / 8 * 8;
    crew.consumer_registers = wanted;
    crew.producer_registers = left;
  }
  crew.held_words = std::min(left - kSpareRegisters - 8, kMostHeldWords);
  const bool verbatim = gemm.source.verbatim && !tiling.weight_pass();
  return crew.held_words >= (verbatim ? 0 : 16) && crew.threads() * tiling.resident_blocks <= 1024;
}

/// Returns false if shared memory does not hold two slots.
bool share_memory(Tiling& tiling, const Hardware& hardware) {
  Gemm& gemm = tiling.gemm;
  const int room = (hardware.shared_bytes + kReservedBytes) / tiling.resident_blocks -
                   kReservedBytes - gemm.operands_start();
  const int64_t source = gemm.source.bytes();
  const int64_t operand = gemm.operand_bytes(tiling.weight_pass());
  const int64_t streaming = room / (source + operand);
  const int64_t resident = (room - tiling.stages() * operand) / source;
  const bool stay = !tiling.weight_pass() && resident >= std::clamp<int64_t>(streaming, 2, 3);
  gemm.crew.resident_stages = stay ? static_cast<int>(tiling.stages()) : 0;
  gemm.crew.slots = static_cast<int>(
      std::min<int64_t>(stay ? resident : streaming, gemm.source.verbatim ? 6 : 4));
  // Loads into registers need room in the L1 cache while they are under way.
  const int used = tiling.resident_blocks * gemm.shared_bytes(tiling.weight_pass());
  if (gemm.crew.slots == 4 && !gemm.source.verbatim &&
      used > hardware.shared_bytes - kLoadsInFlight)
    --gemm.crew.slots;
  return gemm.crew.slots >= 2;
}

class Enumeration {
 public:
  Enumeration(const Problem& problem, const Lowering& lowering, const Hardware& hardware,
              const std::function<void(const Tiling&)>& visit)
      : lowering_(lowering),
        hardware_(hardware),
        visit_(visit),
        source_(Grain::of(problem, lowering.source(), lowering.source_channels)),
        target_(Grain::of(problem, lowering.target(), lowering.target_channels)),
        tiling_{.problem = &problem, .lowering = &lowering},
        gemm_(tiling_.gemm) {
    gemm_.reversed = lowering.reversed;
    gemm_.accumulate = problem.accumulate && !tiling_.weight_pass();
    gemm_.source.fold = lowering.fold;
    gemm_.source.width = chunk_size(problem.dtype) / lowering.fold;
    gemm_.crew.warpgroups = hardware.capability == 90;
    for (int a = 0; a < 3; ++a) {
      gemm_.columns.cell[a] = lowering.axes.at(a).cell;
      gemm_.period[a] = lowering.axes.at(a).period;
      gemm_.dilation[a] = lowering.axes.at(a).dilation;
    }
  }

  void run() {
    const std::set<Stage> stages = stages_of(lowering_, gemm_.source.width);
    for (const auto& [channels, count] : column_choices()) {
      gemm_.columns.channels = channels;
      gemm_.columns.count = count;
      for (const Stage& stage : stages) {
        std::ranges::copy(stage.part, gemm_.part);
        gemm_.source.planes = stage.planes;
        if (tiling_.weight_pass()) {
          gradient_crews();
        } else {
          gemm_.gaps = has_gaps();
          correlator_crews();
        }
      }
    }
  }

 private:
  /// Channels and columns. Further columns of zeros may buy wider stores.
  [[nodiscard]] std::set<std::pair<int, int>> column_choices() const {
    const int positions = lowering_.cell_positions();
    const int all = lowering_.target_channels;
    const int granule = tiling_.weight_pass() ? 8 : target_.channels_last ? target_.vector : 1;
    const int most = kMostColumns / positions;
    std::set<std::pair<int, int>> choices;
    for (const int share : shares_of(all, {most, 3 * most / 4, most / 2, 3 * most / 8, most / 4})) {
      const auto channels = static_cast<int>(round_up(share, granule));
      for (const int multiple : {8, tiling_.weight_pass() ? 8 : 4 * granule}) {
        const auto count =
            static_cast<int>(round_up(int64_t{positions} * channels, std::max(multiple, 8)));
        if (count <= kMostColumns) choices.emplace(channels, count);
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

  void correlator_crews() {
    for (const auto& [consumers, matrices] :
         {std::pair{1, 1}, {1, 2}, {2, 1}, {2, 2}, {2, 4}, {3, 1}, {3, 2}}) {
      gemm_.crew.consumers = consumers;
      gemm_.crew.matrices = matrices;
      if (matrices * gemm_.columns.count > kMostSums) continue;
      for (const bool alternating : {false, true}) {
        gemm_.crew.alternating = alternating;
        if (!alternating || consumers > 1) boxes(gemm_.crew.rows());
      }
    }
  }

  void gradient_crews() {
    const int64_t matrices =
        ceil_div(int64_t{gemm_.chunks()} * chunk_size(tiling_.problem->dtype), kTeamRows);
    for (const int consumers : {1, 2, 3}) {
      const auto each = static_cast<int>(ceil_div(matrices, consumers));
      if ((consumers - 1) * each >= matrices || each > kMostMatrices ||
          each * gemm_.columns.count > kMostSums) {
        continue;
      }
      gemm_.crew.consumers = consumers;
      gemm_.crew.matrices = each;
      for (const int capacity : {64, 128, 256, 512}) {
        if (capacity <= kMostGradientSteps * 2 * chunk_size(tiling_.problem->dtype))
          boxes(capacity);
      }
    }
  }

  void boxes(int capacity) {
    std::vector<Box>& boxes = boxes_[capacity];
    if (boxes.empty()) boxes = good_boxes(*tiling_.problem, lowering_, capacity);
    for (const Box& box : boxes) {
      gemm_.samples = box.samples;
      std::ranges::copy(box.cells, gemm_.box);
      if (!might_fit()) continue;
      if (tiling_.weight_pass()) {
        lay_out_target(tiling_, target_);
      } else {
        plan_stores(tiling_, target_);
      }
      for (const bool verbatim : {false, true}) {
        // f32 is rounded on its way through registers.
        if (verbatim && !(source_.channels_last && source_.vector == 8)) break;
        gemm_.source.verbatim = verbatim;
        lay_out_source(tiling_, source_);
        if (is_compact(tiling_)) resources();
      }
    }
  }

  /// A first look at the source panel's size, which keeps exact sizes from overflowing.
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
        gemm_.crew.producers = producers;
        if (share_registers(tiling_)) visit_(tiling_);
      }
    }
  }

  const Lowering& lowering_;
  const Hardware& hardware_;
  const std::function<void(const Tiling&)>& visit_;
  Grain source_;
  Grain target_;
  Tiling tiling_;
  Gemm& gemm_;
  std::map<int, std::vector<Box>> boxes_;
};

}  // namespace

void for_each_tiling(const Problem& problem, const Lowering& lowering, const Hardware& hardware,
                     const std::function<void(const Tiling&)>& visit) {
  Enumeration(problem, lowering, hardware, visit).run();
}

}  // namespace faltung::gpu::gemm
