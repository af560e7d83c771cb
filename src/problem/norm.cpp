#include "problem/norm.hpp"

#include "problem/activation.hpp"
#include "support/text.hpp"

namespace faltung {
namespace {

using enum NormOperand;

constexpr unsigned kRunning = bit(running_mean) | bit(running_var);
constexpr unsigned kSaved = bit(mean) | bit(invstd);
constexpr unsigned kVariances = bit(variance) | bit(unbiased);
constexpr unsigned kGradients = bit(dx) | bit(dresidual) | bit(dweight) | bit(dbias);

/// The operands without which the pass makes no sense.
unsigned needed(const Norm& norm) {
  const auto any_of = [&](unsigned operands) { return (norm.operands & operands) != 0; };
  unsigned operands = (any_of(kRunning) ? kRunning : 0) | (any_of(kSaved) ? bit(mean) : 0);
  if (norm.has(mean) && !norm.has(variance)) operands |= bit(invstd);
  if (norm.statistics == Statistics::fixed && !(norm.backward && any_of(kSaved))) {
    operands |= kRunning;
  }
  if (!norm.backward) return operands | bit(x) | (norm.trains() && any_of(kSaved) ? 0 : bit(y));
  if (norm.trains()) operands |= bit(x) | kSaved;
  if (norm.has(sums)) operands |= bit(dx);
  if (norm.has(dweight) || (norm.activation && !norm.has(y))) operands |= bit(x);
  return operands | bit(dy);
}

unsigned allowed(const Norm& norm) {
  unsigned operands = bit(x) | bit(residual) | bit(y) | bit(weight) | bit(bias);
  if (norm.statistics != Statistics::none) operands |= kSaved | kRunning;
  if (norm.statistics == Statistics::sample) operands &= ~kRunning;
  if (!norm.backward) return operands | (norm.trains() ? kVariances | bit(moments) : 0);
  if (norm.trains() && !norm.activation && !norm.has(more_dy) && !norm.has(dresidual)) {
    operands |= bit(sums);
  }
  if (!has_slope_in_result(norm.activation)) operands &= ~bit(y);
  return operands | bit(dy) | bit(more_dy) | kGradients;
}

}  // namespace

std::string_view to_string(NormOperand operand) {
  return std::array{"x",           "residual",  "y",       "dy",   "more_dy",
                    "dx",          "dresidual", "weight",  "bias", "running_mean",
                    "running_var", "dweight",   "dbias",   "mean", "invstd",
                    "variance",    "unbiased",  "moments", "sums"}
      .at(static_cast<std::size_t>(operand));
}

bool Norm::writes(NormOperand operand) const {
  const unsigned written =
      backward ? kGradients : bit(y) | kSaved | (trains() ? kRunning | kVariances : 0);
  return (operands & written & bit(operand)) != 0;
}

bool Norm::reads(NormOperand operand) const {
  return has(operand) && (!writes(operand) || (bit(operand) & kRunning) != 0);
}

DType Norm::dtype_of(NormOperand operand) const {
  const bool is_narrow = is_like_x(operand) || (narrow & bit(operand)) != 0;
  return is_narrow || dtype == DType::f64 ? dtype : DType::f32;
}

int64_t Norm::elements_of(NormOperand operand) const {
  if (is_like_x(operand)) return batch * channels * positions;
  if (operand >= moments) return 2 * slices() * channels;
  return operand < mean && !per_sample ? channels : sets();
}

void check(const Norm& norm) {
  if (norm.group_size < 1 || norm.channels % norm.group_size != 0 ||
      (norm.group_size > 1 && norm.statistics != Statistics::sample)) {
    reject("group_size", concat("a divisor of the ", norm.channels, " channels in a sample"),
           norm.group_size);
  }
  for (const NormOperand operand : kNormOperands) {
    if (norm.has(operand) && (allowed(norm) & bit(operand)) == 0) {
      reject(to_string(operand), "no such tensor in this norm", "one");
    }
    if (!norm.has(operand) && (needed(norm) & bit(operand)) != 0) {
      reject(to_string(operand), "a tensor", "none");
    }
  }
}

std::string to_string(const Norm& norm) {
  std::string text = concat(norm.backward ? "backward " : "forward ", to_string(norm.dtype), ' ');
  const char* const per_sample = norm.group_size > 1 ? "group_norm" : "instance_norm";
  text += std::array{"scale", "frozen_batch_norm", "batch_norm", per_sample}.at(
      static_cast<std::size_t>(norm.statistics));
  text += concat(" c=", norm.channels);
  if (norm.group_size > 1) text += concat(" g=", norm.channels / norm.group_size);
  if (norm.has(residual) || norm.has(dresidual)) text += " residual";
  if (norm.activation) text += concat(' ', to_string(norm.activation));
  if (norm.has(moments)) text += " moments";
  if (norm.has(sums)) text += " sums";
  if (!norm.backward && !norm.has(y)) text += " statistics";
  return concat(text, " n=", norm.batch, " in=", norm.positions,
                norm.order == Channels::last ? " x=last" : " x=first");
}

}  // namespace faltung
