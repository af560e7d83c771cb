// Every call comes down to the three passes.
//
// A convolution relates an input, a weight and an output. Each step writes a tensor shaped like one
// of them from tensors shaped like the other two. For an ordinary convolution the input plays x and
// the output y; for a transposed one they swap, and that is the only difference.
#include <algorithm>

#include "api/arguments.hpp"
#include "api/geometry.hpp"
#include "faltung/conv.hpp"
#include "problem/activation.hpp"
#include "problem/shape.hpp"
#include "support/text.hpp"

namespace faltung {
namespace {

enum class Part : std::uint8_t { input, weight, output };

/// The tensors of one step. If one of the two that are read is not given, their product is zero.
struct Term {
  Part writes;
  Argument input, weight, output;
  Argument bias;      ///< Read if the output is written, and written if the weight is.
  bool adds = false;  ///< Onto what an earlier step wrote.
  Argument residual;
};

Argument first_given(std::initializer_list<Argument> arguments) {
  const auto* found = std::find_if(arguments.begin(), arguments.end(),
                                   [](Argument argument) { return argument.given(); });
  return found == arguments.end() ? *arguments.begin() : *found;
}

Layout layout_of(Argument argument) {
  if (!argument.given()) return {};
  const Dims& strides = argument->strides;
  Layout layout{strides[0], strides[1], {}, alignment_of(argument->data)};
  std::copy_backward(strides.begin() + 2, strides.end(), layout.spatial.end());
  return layout;
}

/// The extents with which a step touches one tensor alone, as `operand`. Every sum is then empty.
Problem alone(Argument argument, Operand operand) {
  const Dims& sizes = argument->sizes;
  if (sizes.size() < 3) reject(argument.name, "3 to 5 axes", bracketed(sizes));
  Problem problem{.batch = sizes[0], .in_channels = 0, .out_channels = 0};
  int64_t Axis::* extent = &Axis::kernel;
  if (operand == Operand::w) {
    problem = {.batch = 0, .in_channels = sizes[1], .out_channels = sizes[0]};
  } else {
    (operand == Operand::x ? problem.in_channels : problem.out_channels) = sizes[1];
    extent = operand == Operand::x ? &Axis::in : &Axis::out;
  }
  for (std::size_t i = 2; i < sizes.size(); ++i)
    problem.axes[3 + i - sizes.size()].*extent = sizes[i];
  return problem;
}

void require_no_activation(const ConvOptions& options) {
  if (!options.activation) return;
  reject("activation", "none in a derivative, whose dy is taken before the activation",
         to_string(canonical(options.activation)));
}

/// Checks that the tensors of a call fit together, and turns terms into steps.
class Lowering {
 public:
  struct Shapes {
    std::initializer_list<Argument> like_input, like_weight, like_output, like_bias;
  };

  Lowering(const Shapes& shapes, const ConvOptions& options) : options_(options) {
    const Argument input = first_given(shapes.like_input);
    const Argument weight = first_given(shapes.like_weight);
    const Argument output = first_given(shapes.like_output);
    Dims output_sizes = output.given() ? output->sizes : Dims();
    if (input.given() && weight.given()) {
      Geometry geometry =
          resolve_geometry({input.name, input->sizes}, {weight.name, weight->sizes}, options);
      extents_ = geometry.problem;
      output_sizes = std::move(geometry.output_sizes);
    }
    if (input.given()) require_sizes(shapes.like_input, input->sizes);
    if (weight.given()) require_sizes(shapes.like_weight, weight->sizes);
    require_sizes(shapes.like_output, output_sizes);
    if (output_sizes.size() > 1) require_sizes(shapes.like_bias, {output_sizes[1]});
  }

  void add(Term term) {
    const Operand input = options_.transposed ? Operand::y : Operand::x;
    const Operand output = options_.transposed ? Operand::x : Operand::y;
    Problem problem = extents_;
    if (!term.input.given() || !term.weight.given() || !term.output.given()) {
      // Only the written tensor takes part, or for a bias gradient only the one that is summed.
      const Part kept = term.bias.given() ? Part::output : term.writes;
      if (kept != Part::input) term.input = {};
      if (kept != Part::weight) term.weight = {};
      if (kept != Part::output) term.output = {};
      problem = kept == Part::weight  ? alone(term.weight, Operand::w)
                : kept == Part::input ? alone(term.input, input)
                                      : alone(term.output, output);
    }
    if (term.writes == Part::weight) {
      problem.pass = Pass::weight;
    } else {
      const Operand target = term.writes == Part::input ? input : output;
      problem.pass = target == Operand::y ? Pass::forward : Pass::data;
    }
    problem.dtype = first_given({term.input, term.weight, term.output})->dtype;
    problem.accumulate = options_.accumulate || term.adds;

    Step step;
    for (const auto& [operand, argument] :
         {std::pair(input, term.input), std::pair(Operand::w, term.weight),
          std::pair(output, term.output)}) {
      if (!argument.given()) continue;
      member(problem, operand) = layout_of(argument);
      member(step.operands, operand) = argument->data;
      member(step.names, operand) = argument.name;
    }
    if (term.bias.given()) {
      problem.bias = output == Operand::x ? Bias::x : Bias::y;
      problem.bias_stride = term.bias->strides[0];
      problem.bias_alignment = alignment_of(term.bias->data);
      step.operands.bias = term.bias->data;
      step.names.bias = term.bias.name;
    }
    if (term.residual.given()) {
      problem.residual = layout_of(term.residual);
      step.operands.residual = term.residual->data;
      step.names.residual = term.residual.name;
    }
    problem.activation = options_.activation;
    step.problem = canonical(problem);
    steps_.push_back(step);
  }

  [[nodiscard]] std::vector<Step> steps() && { return std::move(steps_); }

 private:
  const ConvOptions& options_;
  Problem extents_;
  std::vector<Step> steps_;
};

}  // namespace

std::vector<Step> lower(const ConvTensors& tensors, const ConvOptions& options) {
  const Argument x{"x", &tensors.x};
  const Argument w{"w", &tensors.w};
  const Argument bias{"bias", &tensors.bias};
  const Argument y{"y", &tensors.y};
  const Argument residual{"residual", &tensors.residual};
  for (const Argument argument : {x, w, y}) require(argument);
  check_tensors({x, w, bias, residual}, {y});

  Lowering lowering({{x}, {w}, {y, residual}, {bias}}, options);
  lowering.add({.writes = Part::output,
                .input = x,
                .weight = w,
                .output = y,
                .bias = bias,
                .residual = residual});
  return std::move(lowering).steps();
}

std::vector<Step> lower(const BackwardTensors& tensors, const ConvOptions& options) {
  const Argument x{"x", &tensors.x};
  const Argument w{"w", &tensors.w};
  const Argument dy{"dy", &tensors.dy};
  const Argument dx{"dx", &tensors.dx};
  const Argument dw{"dw", &tensors.dw};
  const Argument db{"db", &tensors.db};
  require_no_activation(options);
  require(dy);
  if (dx.given()) require(w, "dx");
  if (dw.given()) require(x, "dw");
  check_tensors({x, w, dy}, {dx, dw, db});

  Lowering lowering({{x, dx}, {w, dw}, {dy}, {db}}, options);
  if (dx.given()) lowering.add({.writes = Part::input, .input = dx, .weight = w, .output = dy});
  if (dw.given() || db.given()) {
    lowering.add({.writes = Part::weight, .input = x, .weight = dw, .output = dy, .bias = db});
  }
  return std::move(lowering).steps();
}

std::vector<Step> lower(const DoubleBackwardTensors& tensors, const ConvOptions& options) {
  const Argument x{"x", &tensors.x};
  const Argument w{"w", &tensors.w};
  const Argument dy{"dy", &tensors.dy};
  const Argument ddx{"ddx", &tensors.ddx};
  const Argument ddw{"ddw", &tensors.ddw};
  const Argument ddb{"ddb", &tensors.ddb};
  const Argument ddy{"ddy", &tensors.ddy};
  const Argument dx{"dx", &tensors.dx};
  const Argument dw{"dw", &tensors.dw};
  require_no_activation(options);
  if (ddy.given() && ddx.given()) require(w, "ddy from ddx");
  if (ddy.given() && ddw.given()) require(x, "ddy from ddw");
  if (dx.given() && ddw.given()) require(dy, "dx from ddw");
  if (dw.given() && ddx.given()) require(dy, "dw from ddx");
  check_tensors({x, w, dy, ddx, ddw, ddb}, {ddy, dx, dw});

  Lowering lowering({{x, ddx, dx}, {w, ddw, dw}, {dy, ddy}, {ddb}}, options);
  if (ddy.given()) {
    const Term of_ddx{.writes = Part::output, .input = ddx, .weight = w, .output = ddy};
    Term of_ddw{.writes = Part::output, .input = x, .weight = ddw, .output = ddy};
    Term first = ddx.given() ? of_ddx : of_ddw;
    first.bias = ddb;
    lowering.add(first);
    of_ddw.adds = true;
    if (ddx.given() && ddw.given()) lowering.add(of_ddw);
  }
  if (dx.given()) lowering.add({.writes = Part::input, .input = dx, .weight = ddw, .output = dy});
  if (dw.given()) lowering.add({.writes = Part::weight, .input = ddx, .weight = dw, .output = dy});
  return std::move(lowering).steps();
}

}  // namespace faltung
