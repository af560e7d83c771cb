#include "harness/problems.hpp"

#include <algorithm>
#include <numeric>

#include "cli/edge_cases.hpp"
#include "harness/environment.hpp"
#include "problem/backward.hpp"
#include "problem/shape.hpp"
#include "support/text.hpp"

namespace faltung::testing {
namespace {

constexpr std::array kPasses{Pass::forward, Pass::data, Pass::weight};
constexpr std::array kDTypes{DType::f32, DType::bf16, DType::f16, DType::f64};
/// Keeps the reference quick.
constexpr double kMaxMultiplyAdds = 2e6;

Bias bias_for(Pass pass, bool transposed) {
  if (pass == Pass::weight) return transposed ? Bias::x : Bias::y;
  return pass == Pass::forward ? Bias::y : Bias::x;
}

bool is_causal_family(const Solver& solver) {
  return solver.name.find(".causal") != std::string::npos;
}

class Draw {
 public:
  explicit Draw(std::mt19937_64& engine) : engine_(engine) {}

  Problem problem() {
    Problem problem = extents();
    problem.pass = one_of(kPasses);
    problem.dtype = chance(15) ? DType::f64 : kDTypes.at(between(0, 2));
    problem.accumulate = chance(30);
    if (chance(50)) problem.bias = bias_for(problem.pass, chance(30));
    if (chance(15)) problem.bias_stride = pick({2, -1, 3});

    const Channels order = chance(50) ? Channels::first : Channels::last;
    const bool mixed = chance(15);
    const bool odd = chance(20);
    for (const Operand operand : kFactors) {
      const bool own_order = mixed || operand == Operand::w;
      const Channels channels = own_order ? pick({Channels::first, Channels::last}) : order;
      member(problem, operand) = odd && chance(60) ? odd_layout(problem, operand, channels)
                                                   : dense_layout(problem, operand, channels);
    }
    return canonical(problem);
  }

  Problem with_sequences(Problem problem, const Solver& solver) {
    const auto takes = [&](Feature feature, int percent) {
      return std::ranges::count(solver.supports, feature) > 0 && chance(percent);
    };
    if (!takes(Feature::history, 100)) return problem;
    const Channels order = nearest_order(problem, Operand::x);
    const bool unaligned = !is_aligned(problem);
    if (is_causal_family(solver)) {
      problem = {.pass = problem.pass,
                 .dtype = problem.dtype,
                 .batch = between(1, 3),
                 .groups = pick({1, 5, 8, 36, 70, 136}),
                 .bias = problem.bias,
                 .bias_stride = problem.bias_stride,
                 .activation = problem.activation};
      const int64_t taps = pick({2, 3, 4, 4, 4, 9, 17, 32, 128});
      problem.axes[kWidth] = {
          .in = between(1, std::min<int64_t>(pick({4, 40, 700, 700, 5000}),
                                             400'000 / (taps * problem.groups))),
          .kernel = taps};
      if (chance(50)) problem.axes[kWidth].in = round_up(problem.axes[kWidth].in, 8);
    }
    if (problem.bias == Bias::x) problem.bias = problem.pass == Pass::data ? Bias::none : Bias::y;
    if (problem.pass == Pass::data) problem.activation = {};
    if (problem.pass == Pass::data) problem.residual.reset();
    Axis& axis = problem.axes.at(sequence_axis(problem));
    axis.pad = span(axis) - 1;
    axis.out = ceil_div(axis.in, axis.stride);
    axis.padding_mode = PaddingMode::zeros;
    if (takes(Feature::segments, 50)) {
      problem.segments = pick({1, 2, 3, 7, 20});
      problem.batch = 1;
    }
    if (chance(60)) problem.history.emplace();
    if (takes(Feature::backward, solver.name == "passes" ? 100 : 40)) {
      make_backward(problem);
    } else if (problem.pass == Pass::forward && !problem.accumulate &&
               takes(Feature::next_history, 80)) {
      problem.next_history.emplace();
      if (problem.segments == 0 && chance(40)) axis.padding_mode = PaddingMode::replicate;
    }
    const bool odd = chance(25);
    for (const Operand operand : kSpatialOperands) {
      const Channels own =
          odd || operand == Operand::history ? pick({Channels::first, Channels::last}) : order;
      Layout layout = odd && chance(60) ? odd_layout(problem, operand, own)
                                        : dense_layout(problem, operand, own);
      if (unaligned && chance(50)) layout.alignment = 1;
      set_layout(problem, operand, layout);
    }
    return canonical(problem);
  }

 private:
  void make_backward(Problem& problem) {
    problem.pass = Pass::backward;
    problem.accumulate = false;
    problem.residual.reset();
    problem.activation = {
        chance(50) ? Activation::Kind::silu : static_cast<Activation::Kind>(between(1, 5)), 0.25};
    if (chance(85)) problem.dw.emplace();
    if (chance(60)) problem.db.emplace();
    if (chance(85) || !problem.dw) problem.dx.emplace();
    if (problem.dx && problem.history && chance(70)) problem.dhistory.emplace();
  }

  int64_t between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(engine_() % static_cast<std::uint64_t>(most - least + 1));
  }
  bool chance(int percent) { return between(0, 99) < percent; }
  template <class Range>
  auto one_of(const Range& values) -> typename Range::value_type {
    return std::data(values)[engine_() % values.size()];
  }
  template <class T>
  T pick(std::initializer_list<T> values) {
    return one_of(values);
  }

  /// An axis with any padding at either end, which may leave a remainder or windows in padding.
  Axis axis(int64_t most_in, int64_t kernel, int64_t stride, int64_t dilation) {
    Axis axis{.in = between(1, most_in), .kernel = kernel, .stride = stride, .dilation = dilation};
    if (chance(40)) axis.in = round_up(axis.in, pick({2, 4, 8}));
    axis.pad = chance(60) ? (span(axis) - 1) / 2 : between(0, span(axis));
    const int64_t after = chance(70) ? axis.pad : between(0, span(axis) + stride);
    axis.out = std::max<int64_t>(floor_div(axis.in + axis.pad + after - span(axis), stride) + 1, 1);
    return axis;
  }

  void draw_axes(Problem& problem, int rank, std::initializer_list<int> kernels) {
    constexpr std::array<int64_t, 3> kMaxIn{700, 72, 20};
    const int64_t most_in = kMaxIn.at(rank - 1) / pick({1, 1, 2, 4});
    const bool uniform = chance(75);
    int64_t kernel = 0;
    int64_t stride = 0;
    int64_t dilation = 0;
    for (int i = 3 - rank; i < 3; ++i) {
      if (kernel == 0 || !uniform) {
        kernel = pick(kernels);
        stride = chance(65) ? 1 : pick({2, 2, 2, 2, 3, 4});
        dilation = chance(80) ? 1 : pick({2, 2, 3, 4, 12});
      }
      problem.axes.at(i) = axis(most_in, kernel, stride, dilation);
    }
  }

  Problem extents() {
    enum Family { kAny, kDense, kPointwise, kThin, kPatch, kGrouped, kDepthwise, kLarge, kEmpty };
    Problem problem{.batch = chance(15) ? between(5, 40) : between(1, 4)};
    const int rank = pick({1, 2, 2, 2, 3});
    const auto width = [&] { return chance(50) ? 8 * between(1, 9) : between(2, 70); };
    const Family family =
        pick({kAny, kAny, kDense, kDense, kDense, kPointwise, kThin, kPatch, kGrouped, kGrouped,
              kDepthwise, kDepthwise, kDepthwise, kLarge, kLarge, kEmpty});
    problem.in_channels = width();
    problem.out_channels = width();
    draw_axes(problem, rank, {1, 2, 3, 3, 3, 3, 4, 5, 7});
    switch (family) {
      case kDense: break;
      case kAny:
        problem.groups = between(1, 3);
        problem.in_channels = between(1, 5);
        problem.out_channels = between(1, 5);
        break;
      case kThin: (chance(70) ? problem.in_channels : problem.out_channels) = between(1, 4); break;
      case kPointwise:
      case kPatch:
        if (family == kPatch) problem.in_channels = between(1, 8);
        for (int i = 3 - rank; i < 3; ++i) {
          const int64_t side = family == kPatch ? between(2, 4) : 1;
          Axis& axis = problem.axes.at(i);
          axis = {.in = axis.in * side, .out = axis.in, .kernel = side, .stride = side};
        }
        break;
      case kGrouped:
        problem.groups = between(2, 9);
        problem.in_channels = pick({2, 4, 4, 8, 12, 16, 24, 32});
        problem.out_channels = problem.in_channels * pick({1, 1, 1, 2});
        break;
      case kLarge:
        if (rank == 1) draw_axes(problem, rank, {7, 12, 15, 31, 33, 64, 128, 300});
        if (rank == 2) draw_axes(problem, rank, {5, 7, 7, 7, 8, 9, 11, 13, 17, 31});
        if (rank == 3) draw_axes(problem, rank, {3, 5, 7});
        [[fallthrough]];
      case kDepthwise:
        problem.groups = chance(30) ? between(1, 5) : width();
        problem.in_channels = 1;
        problem.out_channels = chance(85) ? 1 : between(2, 3);
        break;
      case kEmpty:
        problem.groups = between(1, 3);
        *pick({&problem.batch, &problem.in_channels, &problem.out_channels}) = 0;
        break;
    }
    return problem;
  }

  /// A slice of a larger tensor, perhaps permuted, flipped, misaligned or (if read) expanded.
  Layout odd_layout(const Problem& problem, Operand operand, Channels channels) {
    const View shape = view(problem, operand);
    std::array<int, 5> order{4, 3, 2, 1, 0};
    if (channels == Channels::last) order = {1, 4, 3, 2, 0};
    if (chance(20)) std::swap(order.at(between(0, 4)), order.at(between(0, 4)));
    View::Extents strides{};
    int64_t next = chance(15) ? 2 : 1;
    for (const int axis : order) {
      strides.at(axis) = chance(6) ? -next : next;
      if (!is_written(problem, operand) && chance(4)) strides.at(axis) = 0;
      if (shape.sizes.at(axis) > 1) next *= shape.sizes.at(axis) + (chance(25) ? pick({1, 8}) : 0);
    }
    const int alignment = std::max(pick({2, 4, 8, 16, 16}), size_of(problem.dtype));
    return {strides[0], strides[1], {strides[2], strides[3], strides[4]}, alignment};
  }

  std::mt19937_64& engine_;
};

}  // namespace

std::vector<Problem> edge_cases() {
  std::vector<Problem> problems;
  std::mt19937_64 engine(1);
  for (std::vector<Problem>& variants : cli::edge_cases()) {
    std::shuffle(variants.begin(), variants.end(), engine);
    const auto count = static_cast<int64_t>(variants.size());
    const int64_t kept = std::min(count, ceil_div(count * samples(), kDefaultSamples));
    problems.insert(problems.end(), variants.begin(), variants.begin() + kept);
  }
  return problems;
}

Problem random_problem(std::mt19937_64& engine) {
  while (true) {
    const Problem problem = Draw(engine).problem();
    const double size = bytes_moved(problem) / size_of(problem.dtype);
    if (std::max(multiply_adds(problem), 4 * size) <= kMaxMultiplyAdds) return problem;
  }
}

Problem misaligned(Problem problem, std::mt19937_64& engine) {
  for (int* alignment : {&problem.x.alignment, &problem.w.alignment, &problem.y.alignment,
                         &problem.bias_alignment}) {
    if (engine() % 2 == 0) *alignment = engine() % 2 == 0 ? 1 : size_of(problem.dtype) / 2;
  }
  return canonical(problem);
}

Problem with_padding_modes(Problem problem, std::mt19937_64& engine) {
  if (problem.bias == Bias::x) problem.bias = Bias::none;
  // Layers mostly have one mode, and some kernels take little else.
  const std::uint64_t shared = engine() % 6;
  for (Axis& axis : problem.axes) {
    axis.padding_mode = static_cast<PaddingMode>(shared < 3 ? 1 + shared : engine() % 4);
  }
  return canonical(problem);
}

Problem with_epilogue(Problem problem, const Solver& solver, std::mt19937_64& engine) {
  const auto supports = [&](Feature feature) {
    return std::ranges::count(solver.supports, feature) > 0;
  };
  if (problem.pass == Pass::weight || !supports(Feature::activation)) return problem;
  problem.accumulate = false;
  problem.activation = {static_cast<Activation::Kind>(engine() % 7), 0.25};
  if (supports(Feature::residual) && (!problem.activation || engine() % 2 == 0)) {
    problem.residual = member(problem, written(problem));
    if (engine() % 4 == 0) problem.residual = Layout{.outer = 1, .channel = problem.batch};
  }
  return canonical(problem);
}

Problem with_moments(Problem problem, const Solver& solver, std::mt19937_64& engine) {
  if (problem.pass > Pass::data || !has_elements(problem, written(problem)) ||
      std::ranges::count(solver.supports, Feature::moments) == 0) {
    return problem;
  }
  problem.accumulate = false;
  problem.moments = engine() % 2 == 0 ? Per::channel : Per::sample;
  return canonical(problem);
}

Problem with_prologue(Problem problem, const Solver& solver, std::mt19937_64& engine) {
  if (problem.pass == Pass::backward || has_sequences(problem) ||
      !has_elements(problem, Operand::x) ||
      std::ranges::count(solver.supports, Feature::prologue) == 0) {
    return problem;
  }
  if (problem.bias == Bias::x) problem.bias = Bias::none;
  problem.prologue = {static_cast<Activation::Kind>(engine() % 7), 0.25};
  problem.affine = static_cast<Per>(problem.prologue ? engine() % 3 : 1 + engine() % 2);
  if (problem.pass == Pass::data) {
    problem.accumulate = false;
    problem.activation = {};
    problem.residual.reset();
    problem.moments = Per::none;
    problem.primal = engine() % 4 == 0 ? Layout{.outer = 1, .channel = problem.batch} : problem.x;
  }
  return canonical(problem);
}

Problem with_both_gradients(Problem problem, const Solver& solver) {
  if (problem.pass != Pass::weight || is_causal_family(solver) ||
      std::ranges::count(solver.supports, Feature::backward) == 0) {
    return problem;
  }
  // Its dx is laid out as x, which is now written.
  const View x = view(problem, Operand::x);
  for (std::size_t i = 0; i < x.sizes.size(); ++i) {
    if (x.sizes.at(i) > 1 && x.strides.at(i) == 0) return problem;
  }
  Problem weight = problem;
  weight.accumulate = false;
  Problem data = weight;
  data.pass = Pass::data;
  data.bias = Bias::none;
  if (has_prologue(data)) data.primal = data.x;
  return backward_of(canonical(data), weight).value_or(problem);
}

bool is_for_sequences(const Solver& solver) {
  const std::string& name = solver.name;
  return is_causal_family(solver) || name.ends_with("history") || name == "join" ||
         name == "passes";
}

Problem with_sequences(Problem problem, const Solver& solver, std::mt19937_64& engine) {
  return Draw(engine).with_sequences(problem, solver);
}

std::vector<double> random_offsets(const Problem& problem, std::mt19937_64& engine) {
  if (problem.segments == 0) return {};
  const int64_t length = problem.axes.at(sequence_axis(problem)).in;
  std::vector<double> offsets{0, static_cast<double>(length)};
  while (std::ssize(offsets) <= problem.segments) {
    const auto near = static_cast<int64_t>(offsets[engine() % offsets.size()]);
    const auto offset =
        static_cast<int64_t>(engine() % 3 == 0 ? near + engine() % 3 : engine() % (length + 1));
    offsets.push_back(static_cast<double>(std::min(offset, length)));
  }
  std::ranges::sort(offsets);
  return offsets;
}

std::array<std::vector<double>, 3> integers_after(
    const Problem& problem, const std::function<void(const Operands&)>& solve) {
  std::mt19937_64 values(1);
  std::array<std::vector<double>, 3> tensors;
  Operands operands;
  for (const Operand operand : kFactors) {
    const View shape = view(problem, operand);
    std::vector<double>& tensor = tensors.at(static_cast<std::size_t>(operand));
    tensor.resize(shape.max_offset() - shape.min_offset() + 1);
    for (double& value : tensor) value = static_cast<double>(values() % 9);
    member(operands, operand) = tensor.data() - shape.min_offset();
  }
  solve(operands);
  return tensors;
}

}  // namespace faltung::testing
