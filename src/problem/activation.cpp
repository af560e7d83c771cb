#include "problem/activation.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <numbers>

#include "support/text.hpp"

namespace faltung {
namespace {

constexpr std::array<std::string_view, 7> kNames{"none", "relu", "relu6",    "leaky_relu",
                                                 "silu", "gelu", "hardswish"};

double sigmoid(double z) { return 1 / (1 + std::exp(-z)); }
double normal_cdf(double z) { return std::erfc(-z / std::numbers::sqrt2) / 2; }
double normal_pdf(double z) { return std::exp(-z * z / 2) / std::sqrt(2 * std::numbers::pi); }

}  // namespace

Activation::Activation(std::string_view name, double slope) {
  const auto* found = std::ranges::find(kNames, lowercase(name));
  if (found == kNames.end()) {
    reject("activation", concat("one of ", join(kNames, ", ")), concat('"', name, '"'));
  }
  *this = canonical({static_cast<Kind>(found - kNames.begin()), slope});
}

std::string_view to_string(Activation::Kind kind) {
  return kNames.at(static_cast<std::size_t>(kind));
}

std::string to_string(const Activation& activation, std::string_view slope_name) {
  std::string text(to_string(activation.kind));
  if (activation.kind != Activation::Kind::leaky_relu) return text;
  std::array<char, 32> digits{};
  std::to_chars(digits.begin(), digits.end(), activation.slope);
  return concat(text, ' ', slope_name, '=', digits.data());
}

Activation canonical(Activation activation) {
  if (static_cast<std::size_t>(activation.kind) >= kNames.size()) {
    reject("activation", "one of the seven kinds", static_cast<int>(activation.kind));
  }
  if (activation.kind != Activation::Kind::leaky_relu) activation.slope = 0;
  if (!std::isfinite(activation.slope)) reject("activation", "a finite slope", activation.slope);
  return activation;
}

double activate(const Activation& activation, double z) {
  switch (activation.kind) {
    using enum Activation::Kind;
    case relu: return std::max(z, 0.0);
    case relu6: return std::clamp(z, 0.0, 6.0);
    case leaky_relu: return z > 0 ? z : activation.slope * z;
    case silu: return z * sigmoid(z);
    case gelu: return z * normal_cdf(z);
    case hardswish: return z * std::clamp(z + 3, 0.0, 6.0) / 6;
    case none: break;
  }
  return z;
}

double activation_gradient(const Activation& activation, double z, double dy) {
  switch (activation.kind) {
    using enum Activation::Kind;
    case relu: return z <= 0 ? 0 : dy;
    case relu6: return z <= 0 || z >= 6 ? 0 : dy;
    case leaky_relu: return z > 0 ? dy : activation.slope * dy;
    case silu: return dy * sigmoid(z) * (1 + z * sigmoid(-z));
    case gelu: return dy * (normal_cdf(z) + z * normal_pdf(z));
    case hardswish: return z <= -3 ? 0 : dy * (z < 3 ? z / 3 + 0.5 : 1);
    case none: break;
  }
  return dy;
}

}  // namespace faltung
