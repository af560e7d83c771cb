// The tensors of a Norm. GPU kernels compile this file too, so it includes no standard header.
#pragma once

namespace faltung {

/// Where a norm's mean and variance come from.
enum class Statistics : unsigned char {
  none,    ///< They are zero and one.
  fixed,   ///< They are given for each channel, and are constants in the backward pass.
  batch,   ///< They are x's, for each channel over all samples.
  sample,  ///< They are x's, for each group of channels in each sample.
};

enum class NormOperand : unsigned char {
  // These have x's sizes.
  x,
  residual,
  y,
  dy,
  more_dy,  ///< The gradient from a second user of y, which is added to dy.
  dx,
  dresidual,
  // These have an element for each channel.
  weight,
  bias,
  running_mean,
  running_var,
  dweight,
  dbias,
  // These have an element for each set.
  mean,
  invstd,  ///< 1 / sqrt(variance + eps)
  variance,
  unbiased,  ///< The variance as the running one takes it.
  // These are a neighbouring layer's, and have two rows with an element for each slice and channel.
  moments,  ///< x's means and variances.
  sums,     ///< Those of dy * x, and of dy.
};
inline constexpr int kNormOperandCount = static_cast<int>(NormOperand::sums) + 1;

constexpr unsigned bit(NormOperand operand) { return 1U << static_cast<int>(operand); }

/// What one run takes. The two numbers are no part of a Norm, since they may change at each step.
struct NormOperands {
  void* data[kNormOperandCount] = {};  ///< Null for an operand that the norm lacks.
  double momentum = 0;
  double eps = 0;

  constexpr void*& operator[](NormOperand operand) { return data[static_cast<int>(operand)]; }
  constexpr void* operator[](NormOperand operand) const { return data[static_cast<int>(operand)]; }
};

}  // namespace faltung
