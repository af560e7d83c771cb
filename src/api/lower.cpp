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
  Argument segments, history, next_history;
  /// With any of these the step is the backward pass, which reads the three factors and the bias.
  Argument dx, dw, db, dhistory;
  Argument moments;
  Argument affine, primal, daffine;
};

Argument first_given(std::initializer_list<Argument> arguments) {
  const auto* found = std::find_if(arguments.begin(), arguments.end(),
                                   [](Argument argument) { return argument.given(); });
  return found == arguments.end() ? *arguments.begin() : *found;
}

Layout layout_of(Argument argument) {
  if (!argument.given()) return {};
  const Dims& strides = argument->strides;
  if (strides.size() == 1)
    return {.channel = strides[0], .alignment = alignment_of(argument->data)};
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

void require_no_activation(const ConvOptions& options, std::string_view where) {
  if (!options.activation) return;
  reject("activation", concat("none in ", where), to_string(canonical(options.activation)));
}

/// For the moments, the affine or its gradient, which are about the channels of `tensor`.
void check_rows(Argument rows, Argument tensor) {
  if (!rows.given()) return;
  check_tensors({rows}, {});
  const DType dtype = dtype_of({.dtype = tensor->dtype}, Operand::moments);
  require_kind(rows, dtype, tensor->device);
  if (tensor->sizes.size() < 3) reject(tensor.name, "3 to 5 axes", bracketed(tensor->sizes));
  Dims sizes{2, tensor->sizes[0], tensor->sizes[1]};
  if (rows->sizes.size() != sizes.size()) sizes.erase(sizes.begin() + 1);
  require_sizes({rows}, sizes);
  bool is_plain = alignment_of(rows->data) >= size_of(dtype);
  int64_t adjacent = 1;
  for (std::size_t i = sizes.size(); i-- > 0 && has_elements(*rows.tensor); adjacent *= sizes[i]) {
    is_plain &= sizes[i] == 1 || rows->strides[i] == adjacent;
  }
  if (is_plain) return;
  reject(rows.name, "adjacent elements that are aligned to their size",
         concat("strides ", bracketed(rows->strides), " at ", rows->data));
}

/// check_tensors takes one dtype at a time, so this adds the pairs that it has not seen.
void require_all_apart(std::initializer_list<Argument> outputs,
                       std::initializer_list<Argument> others) {
  for (const Argument output : outputs) {
    for (const Argument other : others) {
      if (output.given() && other.given()) require_apart(output, output->data, other, other->data);
    }
  }
}

Per per(Argument rows) {
  if (!rows.given()) return Per::none;
  return rows->sizes.size() == 2 ? Per::channel : Per::sample;
}

/// Returns whether there is one.
bool check_prologue(const ConvOptions& options, Argument affine, Argument x) {
  if (!options.prologue && !affine.given()) return false;
  if (options.transposed) {
    reject(affine.given() ? "affine" : "prologue", "none for a transposed convolution", "one");
  }
  require(x, "the prologue");
  check_rows(affine, x);
  return true;
}

/// Checks that the tensors of a call fit together, and turns terms into steps.
class Lowering {
 public:
  struct Shapes {
    std::initializer_list<Argument> like_input, like_weight, like_output, like_bias, like_history;
    Argument segments;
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
      check_sequences(shapes, input);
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
    const bool has_products = term.input.given() && term.weight.given() && term.output.given();
    if (!has_products || !reaches_back_)
      term.segments = term.history = term.next_history = term.dhistory = {};
    if (!has_products) {
      // Only the written tensor takes part, or for a bias gradient only the one that is summed.
      const Part kept = term.bias.given() ? Part::output : term.writes;
      if (kept != Part::input) term.input = {};
      if (kept != Part::weight) term.weight = {};
      if (kept != Part::output) term.output = {};
      problem = kept == Part::weight  ? alone(term.weight, Operand::w)
                : kept == Part::input ? alone(term.input, input)
                                      : alone(term.output, output);
    }
    if (term.dx.given() || term.dw.given() || term.db.given()) {
      problem.pass = Pass::backward;
    } else if (term.writes == Part::weight) {
      problem.pass = Pass::weight;
    } else {
      const Operand target = term.writes == Part::input ? input : output;
      problem.pass = target == Operand::y ? Pass::forward : Pass::data;
    }
    problem.dtype = first_given({term.input, term.weight, term.output})->dtype;
    problem.accumulate = options_.accumulate || term.adds;

    Step step;
    if (term.bias.given()) problem.bias = output == Operand::x ? Bias::x : Bias::y;
    if (term.segments.given()) problem.segments = term.segments->sizes[0] - 1;
    problem.moments = per(term.moments);
    if (has_products) {
      problem.prologue = options_.prologue;
      problem.affine = per(term.affine);
    }
    for (const auto& [operand, argument] : std::initializer_list<std::pair<Operand, Argument>>{
             {input, term.input},
             {Operand::w, term.weight},
             {output, term.output},
             {Operand::bias, term.bias},
             {Operand::residual, term.residual},
             {Operand::segments, term.segments},
             {Operand::history, term.history},
             {Operand::next_history, term.next_history},
             {Operand::dx, term.dx},
             {Operand::dw, term.dw},
             {Operand::db, term.db},
             {Operand::dhistory, term.dhistory},
             {Operand::moments, term.moments},
             {Operand::affine, term.affine},
             {Operand::primal, term.primal},
             {Operand::daffine, term.daffine}}) {
      if (!argument.given()) continue;
      if (lacks(problem, operand)) (problem.*optional_layout(operand)).emplace();
      set_layout(problem, operand, layout_of(argument));
      member(step.operands, operand) = argument->data;
      member(step.names, operand) = argument.name;
    }
    if (term.writes == Part::output) problem.activation = options_.activation;
    step.problem = canonical(problem);
    steps_.push_back(step);
  }

  [[nodiscard]] std::vector<Step> steps() && { return std::move(steps_); }

 private:
  void check_sequences(const Shapes& shapes, Argument input) {
    const Argument segments = shapes.segments;
    const Argument any = segments.given() || shapes.like_history.size() == 0
                             ? segments
                             : first_given(shapes.like_history);
    if (!any.given()) return;
    if (options_.transposed) reject(any.name, "none for a transposed convolution", "one");
    const Axis& axis = extents_.axes.at(5 - input->sizes.size());
    if (!is_causal(axis)) {
      reject(any.name, R"(none unless the first spatial axis has "causal" padding)",
             concat("one with padding (", axis.pad, ", ", std::max<int64_t>(trailing_pad(axis), 0),
                    ") there"));
    }
    if (any.name == "next_history" && axis.padding_mode == PaddingMode::replicate && axis.in == 0 &&
        axis.pad > 0) {
      reject(any.name, "none for an empty x with replicated padding and no history", "one");
    }
    Dims sizes = input->sizes;
    sizes[2] = axis.pad;
    if (segments.given()) {
      check_integers(segments, input);
      if (sizes[0] != 1) reject(segments.name, "x at batch 1", concat("batch ", sizes[0]));
      if (segments->sizes[0] < 2) reject(segments.name, "at least two offsets", segments->sizes[0]);
      sizes[0] = segments->sizes[0] - 1;
    }
    require_sizes(shapes.like_history, sizes);
    reaches_back_ = axis.pad > 0;
  }

  const ConvOptions& options_;
  Problem extents_;
  bool reaches_back_ = false;  // Whether a history or segments can make a difference.
  std::vector<Step> steps_;
};

}  // namespace

std::vector<Step> lower(const ConvTensors& tensors, const ConvOptions& options) {
  const Argument x{"x", &tensors.x};
  const Argument w{"w", &tensors.w};
  const Argument bias{"bias", &tensors.bias};
  const Argument y{"y", &tensors.y};
  const Argument residual{"residual", &tensors.residual};
  const Argument segments{"segments", &tensors.segments};
  const Argument history{"history", &tensors.history};
  const Argument next_history{"next_history", &tensors.next_history};
  const Argument moments{"moments", &tensors.moments};
  const Argument affine{"affine", &tensors.affine};
  for (const Argument argument : {x, w, y}) require(argument);
  check_tensors({x, w, bias, residual, history}, {y, next_history});

  Lowering lowering({{x}, {w}, {y, residual}, {bias}, {history, next_history}, segments}, options);
  check_rows(moments, y);
  check_prologue(options, affine, x);
  require_all_apart({moments}, {x, w, bias, y, residual, segments, history, next_history});
  require_all_apart({y, next_history, moments}, {affine});
  lowering.add({.writes = Part::output,
                .input = x,
                .weight = w,
                .output = y,
                .bias = bias,
                .residual = residual,
                .segments = segments,
                .history = history,
                .next_history = next_history,
                .moments = moments,
                .affine = affine});
  return std::move(lowering).steps();
}

std::vector<Step> lower(const BackwardTensors& tensors, const ConvOptions& options) {
  const Argument x{"x", &tensors.x};
  const Argument w{"w", &tensors.w};
  const Argument dy{"dy", &tensors.dy};
  const Argument dx{"dx", &tensors.dx};
  const Argument dw{"dw", &tensors.dw};
  const Argument db{"db", &tensors.db};
  const Argument bias{"bias", &tensors.bias};
  const Argument segments{"segments", &tensors.segments};
  const Argument history{"history", &tensors.history};
  const Argument dhistory{"dhistory", &tensors.dhistory};
  const Argument affine{"affine", &tensors.affine};
  const Argument daffine{"daffine", &tensors.daffine};
  if (options.transposed) require_no_activation(options, "a transposed convolution's derivative");
  require(dy);
  if (dhistory.given()) require(dx, "dhistory");
  if (dx.given()) require(w, "dx");
  if (dw.given()) require(x, "dw");
  if (options.activation) {
    for (const Argument argument : {x, w}) require(argument, "the activation's slope");
    if (db.given()) require(bias, "the activation's slope");
    if (dhistory.given()) require(history, "the activation's slope");
  }
  check_tensors({x, w, dy, bias, history}, {dx, dw, db, dhistory});

  Lowering lowering({{x, dx}, {w, dw}, {dy}, {db, bias}, {history, dhistory}, segments}, options);
  const bool has_prologue = check_prologue(options, affine, x);
  if (daffine.given() != (affine.given() && dx.given())) {
    reject(daffine.name, "one with both affine and dx, and else none",
           daffine.given() ? "one" : "none");
  }
  check_rows(daffine, x);
  if (daffine.given()) require_sizes({daffine}, affine->sizes);
  require_all_apart({daffine}, {x, w, dy, bias, dx, dw, db});
  require_all_apart({dx, dw, db, daffine}, {affine});

  if (options.activation && has_elements(tensors.dy) && (dx.given() || dw.given() || db.given())) {
    lowering.add({.writes = Part::output,
                  .input = x,
                  .weight = w,
                  .output = dy,
                  .bias = bias,
                  .segments = segments,
                  .history = history,
                  .dx = dx,
                  .dw = dw,
                  .db = db,
                  .dhistory = dhistory,
                  .affine = affine});
    return std::move(lowering).steps();
  }
  if (dx.given())
    lowering.add({.writes = Part::input,
                  .input = dx,
                  .weight = w,
                  .output = dy,
                  .segments = segments,
                  .history = dhistory,
                  .affine = affine,
                  .primal = has_prologue ? x : Argument(),
                  .daffine = daffine});
  if (dw.given() || db.given()) {
    lowering.add({.writes = Part::weight,
                  .input = x,
                  .weight = dw,
                  .output = dy,
                  .bias = db,
                  .segments = segments,
                  .history = history,
                  .affine = affine});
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
  require_no_activation(options, "the double backward, whose dy is taken before the activation");
  if (options.prologue) reject("prologue", "none in the double backward", "one");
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
