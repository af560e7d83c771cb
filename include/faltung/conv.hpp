// Convolution and its derivatives on tensor views:
//
//   faltung::conv({.x = x, .w = w, .bias = b, .y = y}, {.stride = 2, .padding = "same"});
//
// x is (batch, channels, spatial...). w is (y's channels, x's channels / groups, kernel...), or for
// a transposed convolution (x's channels, y's channels / groups, kernel...). All tensors of a call
// share one dtype and device. A bad argument throws ArgumentError before any output is touched.
#pragma once

#include <string_view>
#include <vector>

#include "faltung/context.hpp"
#include "faltung/options.hpp"
#include "faltung/planner.hpp"
#include "faltung/policy.hpp"
#include "faltung/problem.hpp"
#include "faltung/tensor.hpp"

namespace faltung {

/// y = activation(conv(prologue(scale * x + shift), w) + bias + residual)
///
/// `segments` and the histories are optional, and need the first spatial axis to be causal.
struct ConvTensors {
  Tensor x, w;
  Tensor bias;      ///< Optional.
  Tensor y;         ///< Written.
  Tensor residual;  ///< Optional. It has y's sizes.
  /// The offsets of sequences that lie end to end in x, at batch 1: i32 on x's device, from 0 to
  /// the length. No window crosses one. They are read at run time, and checked only on the CPU.
  Tensor segments;
  /// The span - 1 positions before x, in place of its padding. With segments it has a row for each.
  Tensor history;
  Tensor next_history;  ///< Written: the history for the piece that follows x.
  /// Optional, and written: the mean and the variance of each channel of y, as a norm needs them.
  /// It is dense and holds f32, unless y holds f64. Its sizes are (2, channels), or for each sample
  /// apart (2, batch, channels).
  Tensor moments;
  /// Optional: the scale and the shift of each channel of x, in the same form. Neither this nor a
  /// prologue is for a transposed convolution, or for one with segments or a history.
  Tensor affine;
};

/// With an activation, dy is the gradient of the activated result. The call then works the
/// activation's input out again, from x, w, the bias and the history. That is not for a transposed
/// convolution, nor for one that had a residual.
///
/// With a prologue or an affine, dx needs x too, and is the gradient of scale * x + shift. That
/// does not go with an activation.
struct BackwardTensors {
  Tensor x;  ///< Needed for dw.
  Tensor w;  ///< Needed for dx.
  Tensor dy;
  Tensor dx, dw, db;               ///< Written: give those that are wanted.
  Tensor bias, segments, history;  ///< As the forward operation had them.
  Tensor dhistory;                 ///< Written, if it is given. It comes only with dx.
  Tensor affine;                   ///< As the forward operation had it.
  Tensor daffine;                  ///< Written. It is given whenever both affine and dx are.
};

/// The derivative of the backward pass. A term whose dd-tensor is not given is zero:
///
///   ddy = conv(ddx, w) + conv(x, ddw) + ddb
///   dx  = the input gradient of dy and ddw
///   dw  = the weight gradient of ddx and dy
struct DoubleBackwardTensors {
  Tensor x, w, dy;       ///< The backward pass's inputs; each is needed only by its terms.
  Tensor ddx, ddw, ddb;  ///< The gradients that arrive at the backward pass's results.
  Tensor ddy, dx, dw;    ///< Written: give those that are wanted.
};

/// How a call runs, as opposed to what it computes.
struct Execution {
  Policy policy;
  Context context;
  Planner* planner = nullptr;  ///< Null uses Planner::global().
};

/// The sizes of y.
FALTUNG_API Dims conv_output_sizes(const Dims& x_sizes, const Dims& w_sizes,
                                   const ConvOptions& options = {});

FALTUNG_API void conv(const ConvTensors& tensors, const ConvOptions& options = {},
                      const Execution& execution = {});

/// conv with `options.transposed` set.
FALTUNG_API void conv_transpose(const ConvTensors& tensors, ConvOptions options = {},
                                const Execution& execution = {});

FALTUNG_API void conv_backward(const BackwardTensors& tensors, const ConvOptions& options = {},
                               const Execution& execution = {});

FALTUNG_API void conv_double_backward(const DoubleBackwardTensors& tensors,
                                      const ConvOptions& options = {},
                                      const Execution& execution = {});

/// One pass of a call.
struct Step {
  /// Which tensor of the call plays each part, such as "dy". Empty where none does.
  struct Names {
    std::string_view x, w, y, bias, residual, segments, history, next_history, dx, dw, db, dhistory,
        moments, affine, primal, daffine;
  };

  Problem problem;
  Operands operands;
  Names names;
};

/// Checks a call and returns the passes that it comes to, to be run in this order. This is for
/// engines that plan ahead and own the workspace: give each step's problem to a Planner. A
/// tensor's `data` may be null here, which stands for a fully aligned address.
FALTUNG_API std::vector<Step> lower(const ConvTensors& tensors, const ConvOptions& options = {});
FALTUNG_API std::vector<Step> lower(const BackwardTensors& tensors,
                                    const ConvOptions& options = {});
FALTUNG_API std::vector<Step> lower(const DoubleBackwardTensors& tensors,
                                    const ConvOptions& options = {});

}  // namespace faltung
