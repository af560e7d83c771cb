// Which features a problem has.
#pragma once

#include <array>
#include <string_view>

#include "faltung/solver.hpp"
#include "problem/shape.hpp"

namespace faltung {

struct FeatureRow {
  Feature feature;
  std::string_view name;  ///< As in "it does not support a bias".
  bool (*is_in)(const Problem&);
};

inline constexpr auto kFeatures = std::to_array<FeatureRow>({
    {Feature::bias, "a bias",
     [](const Problem& p) { return p.bias != Bias::none && p.pass != Pass::weight; }},
    {Feature::bias_gradient, "a bias gradient",
     [](const Problem& p) { return p.bias != Bias::none && p.pass == Pass::weight; }},
    {Feature::accumulate, "accumulating", [](const Problem& p) { return p.accumulate; }},
    {Feature::padding_modes, "padding modes", has_padding_modes},
    {Feature::residual, "a residual", [](const Problem& p) { return p.residual.has_value(); }},
    {Feature::activation, "an activation", [](const Problem& p) { return bool{p.activation}; }},
    {Feature::segments, "segments", [](const Problem& p) { return p.segments > 0; }},
    {Feature::history, "a history", [](const Problem& p) { return p.history.has_value(); }},
    {Feature::next_history, "a next history",
     [](const Problem& p) { return p.next_history.has_value(); }},
    {Feature::backward, "the backward pass as one",
     [](const Problem& p) { return p.pass == Pass::backward; }},
    {Feature::moments, "moments", has_moments},
    {Feature::prologue, "a prologue", has_prologue},
});

/// This stops compiling when Problem or Axis gains a field, which every solver would silently
/// ignore. Give the field a row in kFeatures, and then name it here.
constexpr void every_field_is_plain_or_a_feature(const Problem& problem) {
  [[maybe_unused]] const auto& [pass, dtype, batch, groups, in_channels, out_channels, axes, x, w,
                                y, bias, bias_stride, accumulate, bias_alignment, residual,
                                activation, segments, history, next_history, dx, dw, db, dhistory,
                                moments, prologue, affine, primal] = problem;
  [[maybe_unused]] const auto& [in, out, kernel, stride, dilation, pad, padding_mode] = axes[0];
}

}  // namespace faltung
