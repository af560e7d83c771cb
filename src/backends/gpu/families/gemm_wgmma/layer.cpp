#include "backends/gpu/families/gemm_wgmma/layer.hpp"

#include <algorithm>
#include <bit>
#include <set>
#include <span>

#include "backends/gpu/codegen/mapping.hpp"
#include "backends/gpu/families/weight_runs/program.hpp"
#include "problem/accuracy.hpp"

namespace faltung::gpu::wgmma {
namespace {

using kernels::Extents;
using kernels::kChunkBytes;
using kernels::kGroupLines;
using kernels::Windows;

/// With fewer, most of each product is wasted, and gemm_mma folds columns into their place.
constexpr int kFewestChannels = 16;
/// With narrower groups, nearly all of each product is wasted.
constexpr int kNarrowestGroup = 4;
/// A box is passed over if it needs this many times the cells that the thriftiest needs.
constexpr double kMostWaste = 1.2;
constexpr int kFewestCells = 48;

/// As many groups as one matrix has room for. Each bundle must start at a whole chunk of a line.
int64_t groups_to_bundle(const Problem& problem) {
  const int64_t chunk = kChunkBytes / size_of(problem.dtype);
  const int64_t fewest =
      chunk / dividing_power_of_two(problem.in_channels | problem.out_channels, chunk);
  const int64_t most =
      kernels::kWarpgroupRows / std::max({problem.in_channels, problem.out_channels, int64_t{1}});
  return std::min(std::max(most / fewest * fewest, fewest), problem.groups);
}

/// The sizes, up to `most`, that share an extent out evenly.
std::vector<int> even_shares(int64_t extent, int most) {
  std::vector<int> shares;
  for (int64_t share = std::min<int64_t>(extent, most); share > 0; --share) {
    share = ceil_div(extent, ceil_div(extent, share));
    shares.push_back(static_cast<int>(share));
  }
  return shares;
}

}  // namespace

Layer::Layer(const Problem& merged) : problem(merged), bundled_groups_(groups_to_bundle(merged)) {}

std::string Layer::refusal() const {
  const bool is_weight_pass = problem.pass == Pass::weight;
  if (element_bytes() != 2) return "it takes only bf16 and f16";
  if (std::string reason = groups_refusal(); !reason.empty()) return reason;
  if (std::min(channels(Operand::x), channels(Operand::y)) < kFewestChannels) {
    return "it needs 16 channels on both sides";
  }
  if (!mapping_of(problem, Operand::x, Channels::last) ||
      !mapping_of(problem, Operand::y, Channels::last))
    return "x and y must be channels-last, and aligned to 16 bytes";
  if (is_weight_pass && (problem.bias == Bias::x || !has_runs(problem))) {
    return "its weight pass needs channels in fours, and sums only y for a bias";
  }
  if (!is_weight_pass && channels(source) * taps(problem) * element_bytes() >
                             kMaxTensorCoreSteps * kernels::kStepBytes) {
    return "its sums would be too long to be accurate";
  }
  if (view(problem, Operand::w).elements() > kMaxCount / bundled_groups_ ||
      problem.batch > kMaxCount) {
    return "it counts samples and weights up to 2^29";
  }
  for (const Axis& axis : problem.axes) {
    if (axis.stride > (is_reversed() ? TensorMapping::kLongestStep : TensorMapping::kLongestBox))
      return "it takes strides up to 256, and in the data pass up to 8";
    if (std::max({axis.in, axis.out * axis.stride, span(axis), axis.pad}) > kMaxCount) {
      return "it counts positions up to 2^29";
    }
    if (is_reversed() && axis.stride > 1 && axis.dilation > 1) {
      return "its data pass takes a stride or a dilation, but not both";
    }
  }
  return refusal_of_folds(problem);
}

std::string Layer::groups_refusal() const {
  if (!is_grouped()) return {};
  if (std::min(problem.in_channels, problem.out_channels) < kNarrowestGroup) {
    return "it needs groups of 4 channels on both sides";
  }
  if (has_moments(problem) || has_prologue(problem)) {
    return "with groups it takes no moments and no prologue";
  }
  // What a NaN of another group has spoilt is written again, and by then the old value is gone.
  if (problem.accumulate && problem.pass != Pass::weight) {
    return "with groups it accumulates only in the weight pass";
  }
  return {};
}

double Layer::memory_bytes() const {
  double read = 1;
  for (const Axis& axis : problem.axes) {
    if (!is_reversed() && axis.kernel < axis.stride) read *= 1.0 * axis.kernel / axis.stride;
  }
  return bytes_moved(problem) - (1 - read) * view(problem, Operand::x).elements() * element_bytes();
}

double Layer::cached_bytes(Operand operand, const kernels::LineTile& tile, int64_t lines) const {
  // The TMA reads on into the next bundle, and most such lines lie across two of the cache's.
  const int line = tile.line_bytes / element_bytes();
  if (is_grouped() && (channels(operand) % line != 0 || all_channels(operand) % line != 0))
    return 2.0 * tile.line_bytes;
  return 1.0 * channels(operand) * element_bytes() / lines;
}

int64_t Layer::cells(int a) const {
  const Axis& axis = problem.axes.at(a);
  return is_reversed() ? ceil_div(axis.in, axis.stride) : axis.out;
}

kernels::PhaseTaps Layer::taps_of(int a, int phase) const {
  const Axis& axis = problem.axes.at(a);
  if (!is_reversed()) return {static_cast<int>(axis.kernel), 0, static_cast<int>(-axis.pad)};
  // The lowest of the phase's taps meets the last position of its window.
  const int64_t lowest = floor_mod(phase + axis.pad, axis.stride);
  const int64_t count = std::max<int64_t>(ceil_div(axis.kernel - lowest, axis.stride), 0);
  return {static_cast<int>(count), static_cast<int>(lowest + (count - 1) * axis.stride),
          static_cast<int>(floor_div(phase + axis.pad, axis.stride) - (count - 1) * axis.dilation)};
}

std::vector<Extents> Layer::boxes_up_to(int most_cells) const {
  const int64_t row = cells(kWidth);
  // The TMA's limit counts the positions that a stride passes over.
  const int widest = std::min(most_cells, TensorMapping::kLongestBox / stride(kWidth));
  std::set<int> widths;
  for (const int share : even_shares(row, widest)) {
    widths.insert(static_cast<int>(round_up(share, kGroupLines)));
    if (row <= int64_t{3} * share) widths.insert(share);
  }

  std::vector<Extents> boxes;
  for (const int width : widths) {
    for (const int height : even_shares(cells(kHeight), most_cells / width)) {
      for (const int depth : even_shares(cells(kDepth), most_cells / width / height)) {
        const bool may_widen = width < row && (stride(kWidth) == 1 || 2 * width <= widest);
        const int room =
            may_widen || is_per_sample(problem) ? 1 : most_cells / width / height / depth;
        for (const int samples : even_shares(problem.batch, room)) {
          boxes.push_back({samples, {depth, height, width}});
        }
      }
    }
  }
  const int fewest = std::min(std::ranges::max(boxes, {}, &Extents::count).count(), kFewestCells);
  std::erase_if(boxes, [&](const Extents& box) { return box.count() < fewest; });
  const auto covered = [&](const Extents& box) { return 1.0 * box.count() * jobs(box); };
  const double least = covered(std::ranges::min(boxes, {}, covered));
  std::erase_if(boxes, [&](const Extents& box) {
    return covered(box) > kMostWaste * least || jobs(box) > kMaxCount;
  });
  return boxes;
}

/// The TMA takes any box of any tensor, so another size's kernel serves as it is.
std::optional<Extents> Layer::box_of_another_size(int most_cells, const Recipe& wanted) const {
  const Dims kept = wanted.kept("box");
  const int rank = spatial_rank(problem);
  const auto fits = [&](int64_t extent) { return extent >= 1 && extent <= most_cells; };
  if (std::ssize(kept) != rank + 1 || !std::ranges::all_of(kept, fits)) return {};
  Extents box{.samples = static_cast<int>(kept.back())};
  int64_t count = box.samples;
  for (int i = 0; i < rank; ++i) count *= box.axes[kWidth - i] = static_cast<int>(kept[i]);
  if (!fits(count) || jobs(box) > kMaxCount || (box.samples > 1 && is_per_sample(problem)))
    return {};
  return box;
}

std::optional<Windows> Layer::windows_of(const Extents& box, const Extents& part) const {
  Windows windows{.cells = box,
                  .part = part,
                  .source = {.box = box,
                             .amended = has_padding_modes(problem) ||
                                        (has_prologue(problem) && !is_reversed())}};
  constexpr int64_t kLongest = TensorMapping::kLongestBox;
  for (int a = 0; a < 3; ++a) {
    const Axis& axis = problem.axes.at(a);
    const int64_t extent = box.axes[a] + (part.axes[a] - 1) * axis.dilation;
    // A halo pays only if the taps' boxes overlap.
    if (part.axes[a] > 1 && (step(a) > 1 || axis.dilation > box.axes[a])) return {};
    if (step(a) > TensorMapping::kLongestStep && extent > 1) return {};
    if (std::max(extent * step(a), int64_t{box.axes[a]} * period(a)) > kLongest) return {};
    windows.dilation[a] = static_cast<int>(axis.dilation);
    windows.source.box.axes[a] = static_cast<int>(extent);
  }
  if (box.samples > kLongest) return {};
  return windows;
}

void Layer::for_each_windows(int most_cells, const std::vector<Extents>& parts,
                             const Recipe& wanted, const Visit<Windows>& visit) const {
  const int rank = spatial_rank(problem);
  const auto allows = [&](std::string_view option, const Extents& extents, int width_place) {
    for (int i = 0; i < rank; ++i) {
      if (!wanted.allows(option, extents.axes[kWidth - i], width_place + i)) return false;
    }
    return true;
  };
  const std::optional<Extents> borrowed = box_of_another_size(most_cells, wanted);
  for (const Extents& box : borrowed ? std::vector{*borrowed} : boxes_up_to(most_cells)) {
    if (!allows("box", box, 0) || !wanted.allows("box", box.samples, rank)) continue;
    for (const Extents& part : parts) {
      if (!allows("part", part, 1)) continue;
      if (const auto windows = windows_of(box, part)) for_each_line(*windows, wanted, visit);
    }
  }
}

/// With the widest lines that the channels fill, and with the next narrower ones. The weight pass
/// multiplies whole lines, so there a bundle also gets the narrowest, if those waste less.
void Layer::for_each_line(Windows windows, const Recipe& wanted,
                          const Visit<Windows>& visit) const {
  const int64_t channel_bytes = channels(source) * element_bytes();
  const auto widest = static_cast<int>(std::bit_ceil(
      static_cast<std::uint64_t>(std::min<int64_t>(channel_bytes, kernels::kLongestLine))));
  const bool ends_in_half = ceil_div(channel_bytes, kernels::kStepBytes) % 2 != 0;
  const int narrowest = is_grouped() && problem.pass == Pass::weight && ends_in_half
                            ? kernels::kStepBytes
                            : std::min(widest, kernels::kLongestLine / 2);
  int& bytes = windows.source.line_bytes;
  for (bytes = widest; bytes >= narrowest; bytes /= 2) {
    if (wanted.allows("part", bytes / element_bytes())) visit(windows);
  }
}

TensorMapping Layer::mapping(Operand operand, const kernels::LineTile& tile) const {
  TensorMapping mapped = mapping_of(problem, operand, Channels::last).value();
  mapped.box.front() = static_cast<std::uint32_t>(tile.line_bytes / element_bytes());
  mapped.box.back() = tile.box.samples;
  for (int a = 0; a < 3; ++a) {
    mapped.box.at(3 - a) = tile.box.axes[a];
    mapped.steps.at(3 - a) =
        operand == Operand::x && stride(a) <= TensorMapping::kLongestStep ? stride(a) : 1;
  }
  return mapped;
}

std::string Layer::options_of(const Windows& windows) const {
  const auto axes = [&](const Extents& extents) {
    return join(std::span(extents.axes).last(spatial_rank(problem)), "x");
  };
  return concat(is_grouped() ? concat("bundle=", bundled_groups_, ',') : "",
                "box=", windows.cells.samples, 'x', axes(windows.cells),
                ",part=", axes(windows.part), 'x', windows.source.line_bytes / element_bytes());
}

}  // namespace faltung::gpu::wgmma
