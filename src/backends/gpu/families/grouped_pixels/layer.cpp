#include "backends/gpu/families/grouped_pixels/layer.hpp"

#include <algorithm>
#include <limits>

#include "backends/gpu/codegen/mapping.hpp"
#include "backends/gpu/codegen/program.hpp"
#include "problem/backward.hpp"

namespace faltung::gpu::grouped_pixels {
namespace {

using kernels::kOctet;

/// A bundle's weights, or the sums of their gradient, must fit a block's registers.
constexpr int64_t kMostBundleWeights = 16 << 10;
/// With fewer, the stencils keep up with memory. With more, or in a plane, bands of the weights
/// waste less of each product than a diagonal does.
constexpr int64_t kFewestDepthwiseTaps = 20;
constexpr int64_t kMostDepthwiseTaps = 48;
constexpr int64_t kLongestStride = 4;
constexpr int64_t kLongestSpan = 256;
constexpr int64_t kMaxCount = 1 << 29;

/// The most channels that both x and y can move at once, or zero unless those are adjacent.
int vector_of(const Problem& problem) {
  int64_t steps = kOctet;
  for (const Operand operand : {Operand::x, Operand::y}) {
    auto [sizes, strides] = view(problem, operand);
    if (std::exchange(strides[1], 0) != 1) return 0;
    steps |= sizes[1] | member(problem, operand).alignment / size_of(problem.dtype);
    for (const int64_t stride : strides) steps |= stride;
  }
  return dividing_power_of_two(steps, kOctet);
}

kernels::PixelTensor tensor_of(const View& shape) {
  kernels::PixelTensor tensor{.sample_stride = shape.strides[0],
                              .channels = static_cast<int>(shape.sizes[1])};
  for (int a = 0; a < 3; ++a) {
    tensor.strides[a] = static_cast<unsigned>(shape.strides.at(2 + a));
    tensor.extent[a] = static_cast<int>(shape.sizes.at(2 + a));
  }
  return tensor;
}

bool has_short_offsets(View shape) {
  shape.sizes[0] = 1;
  return shape.min_offset() == 0 && shape.max_offset() <= std::numeric_limits<int>::max();
}

std::string refusal_of_groups(const Problem& problem) {
  const int64_t in = problem.in_channels;
  const int64_t out = problem.out_channels;
  if ((in | out) % kOctet != 0 && (in != out || kOctet % in != 0))
    return "its groups have channels in eights, or 1, 2 or 4 on both sides";
  if (round_up(in, kOctet) * round_up(out, kOctet) * taps(problem) > kMostBundleWeights)
    return "a group's weights do not fit the registers";
  if (in == 1 && (problem.axes[kDepth].kernel == 1 || taps(problem) < kFewestDepthwiseTaps ||
                  taps(problem) > kMostDepthwiseTaps)) {
    return "of depthwise layers it takes volumes with 20 to 48 taps";
  }
  if (problem.groups == 1 && problem.pass != Pass::backward)
    return "with one group it gains only by taking both gradients at once";
  return {};
}

std::string refusal_of_backward(const Problem& problem) {
  if (!is_two_passes(problem) || has_prologue(problem))
    return "its backward pass takes no activation and no prologue, and writes both dx and dw";
  if (problem.dx != problem.x) return "dx is not laid out as x";
  // Each box of y then holds the positions of its job.
  const auto covers_y = [](const Axis& axis) {
    return axis.out <= axis.in && axis.pad < span(axis);
  };
  if (problem.db && !std::ranges::all_of(problem.axes, covers_y))
    return "its backward pass sums a bias gradient only if y is no larger than x";
  return {};
}

}  // namespace

std::string refusal(const Problem& problem) {
  if (size_of(problem.dtype) != 2) return "it takes only bf16 and f16";
  if (std::string reason = refusal_of_groups(problem); !reason.empty()) return reason;
  if (vector_of(problem) < 2) return "x and y must be channels-last, and aligned to four bytes";
  if (problem.pass != Pass::weight && !is_dense(problem, Operand::w, Channels::first) &&
      !is_dense(problem, Operand::w, Channels::last)) {
    return "it needs dense weights";
  }
  if (problem.pass == Pass::weight ? problem.bias == Bias::x : problem.accumulate)
    return "it accumulates only in the weight pass, and there sums only y for a bias";
  for (int a = 0; a < 3; ++a) {
    const Axis& axis = problem.axes.at(a);
    if (axis.stride > (a == kDepth || is_reversed(problem) ? 1 : kLongestStride))
      return "it takes strides up to 4, but none in depth and none for an input gradient";
    if (span(axis) > (a == kDepth ? axis.kernel : kLongestSpan))
      return "it takes windows of up to 256 positions, with no dilation in depth";
    if (std::max({axis.in, axis.out * axis.stride, axis.pad, problem.batch,
                  view(problem, Operand::w).elements()}) > kMaxCount) {
      return "it counts positions and weights up to 2^29";
    }
  }
  if (!has_short_offsets(view(problem, Operand::x)) ||
      !has_short_offsets(view(problem, Operand::y)))
    return "a sample must lie within 2^31 elements from its first";
  return problem.pass == Pass::backward ? refusal_of_backward(problem) : "";
}

kernels::GroupedPixelsConfig config_of(const Problem& problem) {
  const bool reversed = is_reversed(problem);
  kernels::GroupedPixelsConfig config{
      .reversed = reversed,
      .source_width = static_cast<int>(reversed ? problem.out_channels : problem.in_channels),
      .target_width = static_cast<int>(reversed ? problem.in_channels : problem.out_channels),
      .vector = vector_of(problem),
      .weights_last =
          problem.pass != Pass::weight && !is_dense(problem, Operand::w, Channels::first),
      .sums_bias = problem.db || (problem.pass == Pass::weight && problem.bias != Bias::none)};
  for (int a = 0; a < 3; ++a) {
    const Axis& axis = problem.axes.at(a);
    config.axes[a] = {static_cast<int>(axis.kernel), static_cast<int>(axis.stride),
                      static_cast<int>(axis.dilation)};
  }
  return config;
}

kernels::GroupedPixelsArguments arguments_of(const Problem& problem) {
  const bool reversed = is_reversed(problem);
  const Problem pass = problem.pass == Pass::backward ? data_pass_of(problem) : problem;
  kernels::GroupedPixelsArguments arguments{.problem = device_problem(pass),
                                            .source = tensor_of(view(pass, source_of(pass))),
                                            .target = tensor_of(view(pass, target_of(pass)))};
  for (int a = 0; a < 3; ++a) {
    const Axis& axis = problem.axes.at(a);
    arguments.start[a] = static_cast<int>(reversed ? axis.pad - span(axis) + 1 : -axis.pad);
  }
  return arguments;
}

bool suits_tma(const Problem& problem, const Hardware& hardware) {
  return hardware.capability == 90 && mapping_of(problem, Operand::x, Channels::last) &&
         mapping_of(problem, Operand::y, Channels::last);
}

bool suits_tma(const kernels::PixelBox& box, bool is_whole) {
  const int words = box.moved_chunks() * kOctet / 2;
  return std::max({box.rows, box.columns, is_whole ? words : 2 * words}) <=
             TensorMapping::kLongestBox &&
         (is_whole || box.moved_chunks() == box.chunks);
}

std::vector<TensorMapping> mappings_of(const Problem& problem,
                                       const kernels::GroupedPixelsConfig& config) {
  const auto mapped = [&](Operand operand, const kernels::PixelBox& box) {
    TensorMapping mapping = mapping_of(problem, operand, Channels::last).value();
    mapping.box = {static_cast<std::uint32_t>(box.moved_chunks() * kOctet),
                   static_cast<std::uint32_t>(box.columns), static_cast<std::uint32_t>(box.rows), 1,
                   1};
    mapping.swizzled = box.is_swizzled();
    mapping.line_bytes = box.is_swizzled() ? box.pitch() : 0;
    if (mapping.box[0] > TensorMapping::kLongestBox) {
      // Such a box starts at the first channel, so it can count them in pairs.
      mapping.element_bytes *= 2, mapping.strides[0] *= 2;
      mapping.sizes[0] /= 2, mapping.box[0] /= 2;
    }
    return mapping;
  };
  std::vector mappings{mapped(config.reversed ? Operand::y : Operand::x, config.source()),
                       mapped(config.reversed ? Operand::x : Operand::y, config.target())};
  if (problem.pass == Pass::backward) {
    mappings.push_back(mappings.back());
    mappings.back().tensor = &kernels::Pointers::dx;
  }
  return mappings;
}

}  // namespace faltung::gpu::grouped_pixels
