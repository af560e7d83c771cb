#include "api/geometry.hpp"

#include <algorithm>

#include "problem/limits.hpp"
#include "support/text.hpp"

namespace faltung {
namespace {

/// The options along one axis.
struct AxisOptions {
  int64_t stride;
  int64_t dilation;
  Padding padding;
  int64_t output_padding;
  PaddingMode padding_mode;
};

template <class T>
const T& entry(std::string_view name, const PerAxis<T>& option, std::size_t axis,
               std::size_t rank) {
  const std::size_t count = option.values.size();
  if (count != 1 && count != rank) {
    reject(name, concat("one value or one for each of ", rank, " spatial axes"),
           concat(count, " values"));
  }
  return option.values[count == 1 ? 0 : axis];
}

int64_t fitting(std::string_view name, Checked size, int64_t cause) {
  const auto value = size.value();
  if (!value) reject(name, "a value that keeps sizes within 2^60", cause);
  return *value;
}

AxisOptions options_along(const ConvOptions& options, std::size_t axis, std::size_t rank) {
  const AxisOptions along{
      .stride = in_range("stride", entry("stride", options.stride, axis, rank), 1),
      .dilation = in_range("dilation", entry("dilation", options.dilation, axis, rank), 1),
      .padding = entry("padding", options.padding, axis, rank),
      .output_padding = entry("output_padding", options.output_padding, axis, rank),
      .padding_mode = entry("padding_mode", options.padding_mode, axis, rank)};
  if (options.transposed && along.padding_mode != PaddingMode::zeros) {
    reject("padding_mode", "zeros for a transposed convolution", "another");
  }
  in_range("padding", along.padding.before, 0);
  in_range("padding", along.padding.after, 0);
  if (in_range("output_padding", along.output_padding, 0) == 0) return along;
  if (!options.transposed) {
    reject("output_padding", "0 unless the convolution is transposed", along.output_padding);
  }
  if (along.padding.rule != Padding::Rule::counts) {
    reject("output_padding", R"(0 with "same" or "causal" padding)", along.output_padding);
  }
  if (along.output_padding >= std::max(along.stride, along.dilation)) {
    reject(
        "output_padding",
        concat("less than the stride (", along.stride, ") or the dilation (", along.dilation, ')'),
        along.output_padding);
  }
  return along;
}

/// Sets `out` and `pad` from `in`.
void convolve(Axis& axis, int64_t span, const AxisOptions& options, std::string_view weight) {
  const Padding& padding = options.padding;
  if (padding.rule != Padding::Rule::counts) {
    axis.out = ceil_div(axis.in, axis.stride);
    const int64_t needed = std::max<int64_t>((axis.out - 1) * axis.stride + span - axis.in, 0);
    axis.pad = padding.rule == Padding::Rule::same ? needed / 2 : span - 1;
    return;
  }
  const int64_t padded = fitting("padding", Checked(axis.in) + padding.before + padding.after,
                                 std::max(padding.before, padding.after));
  if (span > padded) {
    reject(weight, concat("a kernel that spans at most the padded input's ", padded, " positions"),
           concat(span, " (", axis.kernel, " taps at dilation ", axis.dilation, ')'));
  }
  axis.out = (padded - span) / axis.stride + 1;
  axis.pad = padding.before;
}

/// Sets `in` and `pad` from `out`.
void transpose(Axis& axis, int64_t span, const AxisOptions& options) {
  const Padding& padding = options.padding;
  if (padding.rule != Padding::Rule::counts) {
    axis.in = fitting("stride", Checked(axis.out) * axis.stride, axis.stride);
    const int64_t excess = std::max<int64_t>(span - axis.stride, 0);
    axis.pad = padding.rule == Padding::Rule::same ? excess / 2 : 0;
    return;
  }
  const int64_t full = fitting(
      "stride", Checked(axis.out - 1) * axis.stride + span + options.output_padding, axis.stride);
  axis.in = full - padding.before - padding.after;
  axis.pad = padding.before;
  if (axis.in < std::min<int64_t>(axis.out, 1)) {
    reject("padding", concat("less than the output's ", full, " positions in all"),
           concat(padding.before, " and ", padding.after));
  }
}

void check_sizes(NamedSizes input, NamedSizes weight) {
  if (input.sizes.size() < 3 || input.sizes.size() > 5) {
    reject(input.name, "3 to 5 axes (batch, channels and 1 to 3 spatial)", bracketed(input.sizes));
  }
  if (weight.sizes.size() != input.sizes.size()) {
    reject(weight.name, concat(input.sizes.size(), " axes, as ", input.name, " has"),
           bracketed(weight.sizes));
  }
  for (const NamedSizes& tensor : {input, weight}) {
    const auto [least, most] = std::minmax_element(tensor.sizes.begin(), tensor.sizes.end());
    if (*least < 0 || *most > kMaxSize) {
      reject(tensor.name, "sizes from 0 to 2^60", bracketed(tensor.sizes));
    }
  }
  if (std::find(weight.sizes.begin() + 2, weight.sizes.end(), 0) != weight.sizes.end()) {
    reject(weight.name, "at least one tap along each axis", bracketed(weight.sizes));
  }
}

Problem resolve_channels(NamedSizes input, NamedSizes weight, const ConvOptions& options) {
  const int64_t groups = in_range("groups", options.groups, 1);
  for (const auto& [name, channels] :
       {std::pair(input.name, input.sizes[1]), std::pair(weight.name, weight.sizes[0])}) {
    if (channels % groups != 0) {
      reject("groups", concat("a divisor of ", name, "'s ", channels, " channels"), groups);
    }
  }
  const int64_t grouped = fitting("groups", Checked(groups) * weight.sizes[1], groups);
  const int64_t expected = options.transposed ? weight.sizes[0] : grouped;
  if (input.sizes[1] != expected) {
    reject(input.name,
           concat(expected, " channels, for ", weight.name, " of sizes ", bracketed(weight.sizes),
                  " and groups=", groups),
           input.sizes[1]);
  }
  return {.batch = input.sizes[0],
          .groups = groups,
          .in_channels = weight.sizes[1],
          .out_channels = weight.sizes[0] / groups};
}

}  // namespace

Padding::Padding(std::string_view word) {
  const std::string lower = lowercase(word);
  if (lower == "same") {
    rule = Rule::same;
  } else if (lower == "causal") {
    rule = Rule::causal;
  } else if (lower != "valid") {
    reject("padding", R"("valid", "same" or "causal")", concat('"', word, '"'));
  }
}

Geometry resolve_geometry(NamedSizes input, NamedSizes weight, const ConvOptions& options) {
  check_sizes(input, weight);
  Problem problem = resolve_channels(input, weight, options);
  Dims output{problem.batch,
              problem.groups * (options.transposed ? problem.in_channels : problem.out_channels)};

  const std::size_t rank = input.sizes.size() - 2;
  for (std::size_t i = 0; i < rank; ++i) {
    const AxisOptions along = options_along(options, i, rank);
    Axis& axis = problem.axes[3 - rank + i];
    axis = {.kernel = weight.sizes[2 + i],
            .stride = along.stride,
            .dilation = along.dilation,
            .padding_mode = along.padding_mode};
    const int64_t span =
        fitting("dilation", Checked(axis.kernel - 1) * axis.dilation + 1, axis.dilation);
    if (options.transposed) {
      axis.out = input.sizes[2 + i];
      transpose(axis, span, along);
    } else {
      axis.in = input.sizes[2 + i];
      convolve(axis, span, along, weight.name);
    }
    output.push_back(options.transposed ? axis.in : axis.out);
  }
  return {problem, output};
}

}  // namespace faltung
