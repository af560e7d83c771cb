// The activations and their derivatives in fp64, as kernels are held against them.
#pragma once

#include <string>
#include <string_view>

#include "faltung/options.hpp"

namespace faltung {

std::string_view to_string(Activation::Kind kind);
/// Such as "silu" or "leaky_relu slope=0.1".
std::string to_string(const Activation& activation, std::string_view slope_name = "slope");

/// With a slope of zero for a kind that has none. Throws ArgumentError.
Activation canonical(Activation activation);

/// A NaN stays one.
double activate(const Activation& activation, double z);
/// The gradient of z, from that of its activation. Where the slope is zero so is the result, even
/// if `dy` is not finite.
double activation_gradient(const Activation& activation, double z, double dy);

/// Whether `activation_gradient` gives the same for the activation of z as for z.
constexpr bool has_slope_in_result(const Activation& activation) {
  using enum Activation::Kind;
  return activation.kind == none || activation.kind == relu || activation.kind == relu6 ||
         (activation.kind == leaky_relu && activation.slope >= 0);
}

}  // namespace faltung
