#include "backends/gpu/families/depthwise_toeplitz/boxes.hpp"

#include <algorithm>

#include "backends/gpu/codegen/fusion.hpp"
#include "backends/gpu/codegen/mapping.hpp"

namespace faltung::gpu::toeplitz {
namespace {

using enum kernels::BoxAxis;
using kernels::SmemPlanes;
using kernels::ToeplitzConfig;

/// Shared memory serves eight pieces of 16 bytes at once, if they lie in different banks.
constexpr int kPieceBytes = 16;
constexpr int kPieces = 8;

/// The least number from `pieces` on that leaves this remainder.
int padded(int pieces, int remainder, int modulus) {
  return pieces + ((remainder - pieces) % modulus + modulus) % modulus;
}

/// The most elements that an access along the adjacent axis may have, wherever it is in the tensor.
int widest_access(const Problem& problem, Operand operand, int adjacent) {
  const View shape = view(problem, operand);
  int64_t multiples = shape.sizes.at(adjacent);
  for (int axis = 0; axis < kBoxAxes; ++axis)
    multiples |= axis == adjacent ? 0 : shape.strides.at(axis);
  return dividing_power_of_two(multiples,
                               member(problem, operand).alignment / size_of(problem.dtype));
}

}  // namespace

std::optional<kernels::BoxAxis> adjacent_axis(const Problem& problem, Operand operand) {
  const Layout& layout = member(problem, operand);
  if (layout.spatial[kWidth] == 1 || view(problem, operand).sizes[kColumnAxis] == 1)
    return kColumnAxis;
  if (layout.channel == 1) return kChannelAxis;
  if (layout.spatial[kHeight] == 1 && !has_padding_modes(problem)) return kRowAxis;
  return std::nullopt;
}

int widest_run(const Problem& problem, Operand operand) {
  return adjacent_axis(problem, operand) == kColumnAxis
             ? widest_access(problem, operand, kColumnAxis)
             : 1;
}

/// Eight neighbouring lines are some samples by some rows. The samples are spread evenly over the
/// banks, and rows of an odd length fill the places between.
void pad_boxes(ToeplitzConfig& config) {
  const int piece = kPieceBytes / config.element_bytes;
  const int rows = std::max(kPieces / config.target.extent[kSampleAxis], 1);
  for (SmemPlanes* planes : {&config.source, &config.target}) {
    const int* const extent = planes->extent;
    const int row = extent[kColumnAxis] / piece | (rows > 1 ? 1 : 0);
    const int plane = padded(extent[kRowAxis] * row, config.target.extent[kRowAxis] * row,
                             extent[kDepthAxis] > 1 ? rows : 1);
    const int sample = padded(extent[kDepthAxis] * plane, rows, rows < kPieces ? 2 * rows : 1);
    planes->stride[kRowAxis] = row * piece;
    planes->stride[kDepthAxis] = plane * piece;
    planes->stride[kSampleAxis] = sample * piece;
    planes->stride[kChannelAxis] = extent[kSampleAxis] * sample * piece;
  }
}

void set_units(ToeplitzConfig& config, const Problem& problem) {
  const int piece = kPieceBytes / config.element_bytes;
  for (const bool is_source : {true, false}) {
    SmemPlanes& planes = is_source ? config.source : config.target;
    const Operand operand = is_source ? source_of(problem) : target_of(problem);
    planes.adjacent = adjacent_axis(problem, operand).value_or(kColumnAxis);
    if (planes.is_transposed()) {
      // Every box must start and end on a whole unit.
      const int lead = is_source && planes.adjacent == kRowAxis ? config.axes[kHeight].lead : 0;
      planes.unit_columns = 4 / config.element_bytes;
      planes.unit_across = dividing_power_of_two(
          lead | planes.extent[planes.adjacent] | config.target.extent[planes.adjacent],
          widest_access(problem, operand, planes.adjacent));
      const int size = planes.unit_across * planes.stride[kChannelAxis] / piece;
      const int apart = std::max(kPieces * planes.unit_across / config.channels(), 1);
      if (planes.adjacent == kChannelAxis)
        planes.skew = (padded(size, apart, kPieces) - size) * piece;
      continue;
    }
    const Axis& width = problem.axes[kWidth];
    planes.unit_columns = widest_run(problem, operand);
    if (is_source) {
      planes.unit_columns = dividing_power_of_two(config.axes[kWidth].lead, planes.unit_columns);
      if (!allows_runs(width, planes.unit_columns)) planes.unit_columns = 1;
    }
    // The border is made from a run while that is in registers.
    const bool is_amended = planes.unit_columns > 1 && border_width(width) > 0 &&
                            width.padding_mode != PaddingMode::circular;
    planes.async = planes.unit_columns * config.element_bytes >= 4 &&
                   (is_source ? !is_amended : config.weight_pass);
  }
}

void spread_threads(ToeplitzConfig& config) {
  for (SmemPlanes* planes : {&config.source, &config.target}) {
    int left = config.threads();
    for (int place = 0; place < kBoxAxes; ++place) {
      const int axis = planes->axis_at(place);
      const int units = planes->extent[axis] / planes->unit(axis);
      const int steps = (units + left - 1) / left;
      planes->threads[axis] = (units + steps - 1) / steps;
      left /= planes->threads[axis];
    }
  }
}

bool suits_tma(const Problem& problem, const Hardware& hardware) {
  return hardware.capability >= 90 && size_of(problem.dtype) == 2 && !has_padding_modes(problem) &&
         (!problem.accumulate || problem.pass == Pass::weight) &&
         gpu::mapping_of(problem, Operand::x, Channels::last) &&
         gpu::mapping_of(problem, Operand::y, Channels::last);
}

/// A warp holds a row of the box while it transposes that.
bool suits_tma(const ToeplitzConfig& config) {
  constexpr int kMostColumns = 128;
  return (config.channels() == 8 || config.channels() == 16) && config.segments() == 1 &&
         config.source.extent[kColumnAxis] <= kMostColumns &&
         std::ranges::max(config.source.extent) <= TensorMapping::kLongestBox;
}

void interleave_boxes(ToeplitzConfig& config) {
  for (SmemPlanes* planes : {&config.source, &config.target}) {
    const SmemPlanes box = *planes;
    *planes = {.adjacent = kChannelAxis, .async = planes == &config.source || config.weight_pass};
    std::ranges::copy(box.extent, planes->extent);
    int size = config.channels();
    for (const int axis : {kColumnAxis, kRowAxis, kDepthAxis, kSampleAxis}) {
      planes->stride[axis] = size;
      size *= box.extent[axis];
    }
    planes->stride[kChannelAxis] = size / config.channels();  // It gives only the box's size.
  }
}

TensorMapping mapping_of(const SmemPlanes& planes, const Problem& problem, Operand operand) {
  TensorMapping mapping = gpu::mapping_of(problem, operand, Channels::last).value();
  for (int place = 0; place < kBoxAxes; ++place)
    mapping.box.at(place) = planes.extent[planes.axis_at(place)];
  mapping.swizzled = planes.extent[kChannelAxis] > 8;
  return mapping;
}

/// Threads may step up to twice as far as the box reaches. A border may repeat any part of its
/// axis.
bool is_compact(const ToeplitzConfig& config, const Problem& problem) {
  const auto fits = [&](const SmemPlanes& planes, Operand operand) {
    const View shape = view(problem, operand);
    double total = 0;
    for (int axis = 0; axis < kBoxAxes; ++axis) {
      const Axis* const spatial = axis < kDepthAxis ? nullptr : &problem.axes.at(axis - kDepthAxis);
      const bool repeats = spatial != nullptr && spatial->padding_mode != PaddingMode::zeros;
      total += static_cast<double>(2 * (planes.extent[axis] - 1) + (repeats ? spatial->in : 0)) *
               std::abs(static_cast<double>(shape.strides.at(axis)));
    }
    return total * config.element_bytes < static_cast<double>(kMaxBlocks);
  };
  return fits(config.source, source_of(problem)) && fits(config.target, target_of(problem));
}

}  // namespace faltung::gpu::toeplitz
