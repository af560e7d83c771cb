// A norm is what lies between two convolutions. Its forward pass is
//
//   y = activation(z),  z = (x - mean) * invstd * weight + bias + residual
//
// and any term may be missing. The elements that share a mean and a variance are a set. Batch,
// instance and group norm differ only in their sets.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "faltung/options.hpp"
#include "faltung/tensor.hpp"
#include "problem/norm_operands.hpp"
#include "support/integers.hpp"

namespace faltung {

inline constexpr auto kNormOperands = [] {
  std::array<NormOperand, kNormOperandCount> all{};
  for (int i = 0; i < kNormOperandCount; ++i) all[i] = static_cast<NormOperand>(i);
  return all;
}();

std::string_view to_string(NormOperand operand);

constexpr bool is_like_x(NormOperand operand) { return operand < NormOperand::weight; }

/// One pass of a norm, on tensors that are dense, fully aligned and not empty.
///
/// The forward pass writes y, or x's statistics, or both. It reads fixed statistics
/// from the running ones, and otherwise moves those towards x's by the momentum. With `moments` it
/// does not sum x.
///
/// The backward pass writes whichever gradients it has. It reads `mean` and `invstd`, or without
/// them the running statistics. It takes the activation's slope from y if it has that, and else
/// works z out again. With `sums` it has nothing but dy behind the norm, and does not sum that.
struct Norm {
  bool backward = false;
  DType dtype = DType::f32;
  Channels order = Channels::first;
  int64_t batch = 1;
  int64_t channels = 1;
  int64_t positions = 1;  ///< In one channel of one sample.
  Statistics statistics = Statistics::none;
  int64_t group_size = 1;  ///< Channels in a set. More than one only with Statistics::sample.
  Activation activation;
  unsigned operands = 0;  ///< A bit for each that it has.
  /// A bit for each vector of 16-bit elements like x's. The others hold f32, or f64 if x does.
  unsigned narrow = 0;
  /// Only without statistics: each sample has a weight and a bias of its own.
  bool per_sample = false;

  [[nodiscard]] bool has(NormOperand operand) const { return (operands & bit(operand)) != 0; }
  [[nodiscard]] bool writes(NormOperand operand) const;
  [[nodiscard]] bool reads(NormOperand operand) const;
  [[nodiscard]] DType dtype_of(NormOperand operand) const;
  [[nodiscard]] int64_t elements_of(NormOperand operand) const;

  /// Whether the statistics are x's own.
  [[nodiscard]] bool trains() const { return statistics >= Statistics::batch; }
  /// How many runs of samples have sets of their own: each sample, or all as one.
  [[nodiscard]] int64_t slices() const {
    return statistics == Statistics::sample || per_sample ? batch : 1;
  }
  [[nodiscard]] int64_t sets() const { return slices() * channels / group_size; }
  [[nodiscard]] int64_t set_size() const { return batch / slices() * group_size * positions; }
};

/// Throws ArgumentError if its operands do not make a pass.
void check(const Norm& norm);

/// Such as "forward bf16 batch_norm c=64 residual relu n=128 in=3136 x=last".
std::string to_string(const Norm& norm);

}  // namespace faltung
