#include "cli/edge_cases.hpp"

#include <algorithm>

#include "api/geometry.hpp"
#include "problem/shape.hpp"
#include "support/text.hpp"

namespace faltung::cli {
namespace {

constexpr std::string_view kTable =
#include "edge_cases.inc"
    ;

Dims numbers(std::string_view text) {
  Dims values;
  for (const std::string_view part : split(text, 'x')) {
    values.push_back(std::stoll(std::string(part)));
  }
  return values;
}

std::vector<Problem> variants_of(Problem problem, bool transposed) {
  std::vector<Problem> variants;
  for (const Pass pass : {Pass::forward, Pass::data, Pass::weight}) {
    problem.pass = pass;
    problem.bias = transposed ? Bias::x : Bias::y;
    if (pass == (transposed ? Pass::forward : Pass::data)) problem.bias = Bias::none;
    for (const DType dtype : {DType::f32, DType::bf16, DType::f16, DType::f64}) {
      problem.dtype = dtype;
      for (const Channels channels : {Channels::first, Channels::last}) {
        for (const Operand operand : kFactors) {
          member(problem, operand) = dense_layout(problem, operand, channels);
        }
        for (const bool accumulate : {false, true}) {
          problem.accumulate = accumulate;
          const Problem variant = canonical(problem);
          if (std::find(variants.begin(), variants.end(), variant) == variants.end()) {
            variants.push_back(variant);
          }
        }
      }
    }
  }
  return variants;
}

}  // namespace

std::vector<std::vector<Problem>> edge_cases() {
  std::vector<std::vector<Problem>> rows;
  for (const std::string_view line : split(kTable.substr(kTable.find('\n') + 1), '\n')) {
    if (line.empty()) continue;
    const auto cells = split(line, ',');
    const Dims pads = numbers(cells.at(3));
    const ConvOptions options{.stride = numbers(cells.at(2)),
                              .padding = std::vector<Padding>(pads.begin(), pads.end()),
                              .dilation = numbers(cells.at(4)),
                              .groups = numbers(cells.at(5)).front(),
                              .transposed = cells.at(6) == "1",
                              .output_padding = numbers(cells.at(7))};
    const Geometry geometry =
        resolve_geometry({"x", numbers(cells.at(0))}, {"w", numbers(cells.at(1))}, options);
    rows.push_back(variants_of(geometry.problem, options.transposed));
  }
  return rows;
}

}  // namespace faltung::cli
