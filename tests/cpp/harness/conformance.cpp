#include "harness/conformance.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <limits>
#include <list>
#include <map>
#include <random>

#include "harness/defined_results.hpp"
#include "harness/environment.hpp"
#include "harness/guarded.hpp"
#include "harness/problems.hpp"
#include "problem/backward.hpp"
#include "problem/definition.hpp"
#include "problem/scalars.hpp"
#include "support/text.hpp"

namespace faltung::testing {
namespace {

enum class Data : std::uint8_t {
  integers,
  sparse,
  random,
  outlier,  ///< The random data, with one huge value.
  offset,
  // The rest are integers with some values that are not finite.
  non_finite,
  overflowed,  ///< An eighth of one activation is infinite, or NaN.
  all_nan,     ///< One activation is all NaN.
  non_finite_weights,
};

constexpr std::array<std::string_view, 9> kDataNames{
    "integers",          "sparse data",     "random data",     "data with one huge value",
    "offset data",       "non-finite data", "overflowed data", "data that is all NaN",
    "non-finite weights"};

bool is_whole(Data data) { return data < Data::random || data > Data::offset; }
bool is_finite(Data data) { return data < Data::non_finite; }

double draw(Data data, std::mt19937_64& engine) {
  const std::uint64_t bits = engine();
  if (data == Data::sparse && bits / 7 % 8 != 0) return 0;
  if (is_whole(data)) return static_cast<double>(bits % 7) - 3;
  const double uniform = static_cast<double>(bits >> 11) * 0x1p-52 - 1;
  // The scale keeps the longest sums within the range of f16.
  return data == Data::offset ? (100 + uniform) / 1024 : uniform;
}

/// A relative error over fewer values than this says more about cancellation than about a kernel.
constexpr int64_t kMinForNorm = 8;

double rounded(double value, DType dtype) {
  return visit_dtype(dtype, [&]<class T>(T) { return static_cast<double>(static_cast<T>(value)); });
}

double error_bound(DType dtype, const Traits& traits) {
  if (dtype == DType::f64) return 1e-12;
  if (dtype == DType::bf16) return 8e-3;
  return dtype == DType::f16 || traits.tf32 ? 1e-3 : 1e-5;
}

/// Whether an adapter adds to finished results. Whole numbers may then round differently in 16
/// bits, and in place a margin's zeros can make NaN of an infinite gradient.
bool rounds_twice(const Plan& plan) {
  const auto has = [&](const char* adapter) {
    return plan.recipe().find(adapter) != std::string::npos;
  };
  const Problem& problem = plan.problem();
  if (size_of(problem.dtype) > 2) return has("in_place") && problem.pass == Pass::weight;
  return has("accumulate(") || has("epilogue(") || has("in_place") || has("passes(") ||
         (has("prologue(") && problem.pass == Pass::data) ||
         (has("history(") && problem.pass == Pass::weight) ||
         (has("pad(") && problem.pass == Pass::data);
}

bool keeps_whole_numbers(const Problem& problem) {
  return std::max(problem.activation.kind, problem.prologue.kind) <= Activation::Kind::relu6;
}

/// One problem's tensors on a device, with one kind of data and the reference's answer to it.
class Trial {
 public:
  Trial(const Problem& problem, Device device) : problem_(problem), device_(device) {
    for (const Operand operand : kOperands) {
      if (is_written(problem, operand) && has_elements(problem, operand))
        outputs_.push_back(tensors_.size());
      tensors_.emplace_back(view(problem, operand), dtype_of(problem, operand),
                            layout_of(problem, operand).alignment, device);
      member(operands_, operand) = tensors_.back().data();
    }
  }

  void load(Data data) {
    data_ = data;
    const std::size_t seed = std::hash<std::string>()(to_string(problem_));
    // Where the pass reads two activations, these kinds of data spoil either one.
    spoiled_ = is_activation(0) && (!is_activation(2) || seed % 2 == 0) ? 0 : 2;
    if (data == Data::outlier) {
      // A NaN in its place shows which results it reaches.
      fill(seed, std::numeric_limits<double>::quiet_NaN());
      reached_ = expected_;
    }
    fill(seed, problem_.dtype == DType::f16 ? 1e4 : 1e9);
  }

  /// Whether a plan is held to anything on the data that is loaded.
  [[nodiscard]] bool applies_to(const Plan& plan) const {
    // Vendors' data passes read zeros beyond the ends of y, as padding.
    if (plan.traits().vendor && data_ == Data::non_finite_weights) return false;
    if (plan.traits().vendor && plan.traits().transform && !is_finite(data_)) return false;
    // A NaN passes a ReLU's slope as a positive value does, and so cannot show what a huge one
    // reaches.
    const bool spoils_a_slope = has_slope() || (problem_.dx && problem_.prologue && spoiled_ == 0);
    if (spoils_a_slope && data_ == Data::outlier) return false;
    return data_ != Data::outlier || (!plan.traits().transform && plan.traits().deterministic);
  }

  /// What is wrong with a plan's results, or nothing.
  std::string check(const Plan& plan) {
    const AllValues results = run(plan, 0);
    if (data_ == Data::random) clean_[&plan] = results;
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      if (!tensors_[i].intact()) return concat("it wrote outside ", name(i));
      const bool is_output = std::count(outputs_.begin(), outputs_.end(), i) > 0;
      if (!is_output && !same_bits(results.at(i), before_.at(i))) {
        return concat("it changed ", name(i));
      }
      if (!is_output) continue;
      const std::string fault = kOperands.at(i) == Operand::moments ? compare_moments(results)
                                : data_ == Data::outlier
                                    ? compare_outside(i, results.at(i), clean_.at(&plan).at(i))
                                    : compare(i, results.at(i), plan);
      if (!fault.empty()) return concat(name(i), ": ", fault);
    }
    if (!workspace_intact_) return "it wrote outside its workspace";
    if (data_ == Data::random && plan.traits().deterministic) {
      const AllValues again = run(plan, 3);
      for (const std::size_t i : outputs_) {
        if (!same_bits(results.at(i), again.at(i))) return "a second run gave other bits";
      }
    }
    return {};
  }

 private:
  static std::string_view name(std::size_t i) { return to_string(kOperands.at(i)); }

  [[nodiscard]] bool has_slope() const {
    return problem_.pass == Pass::backward && problem_.activation;
  }

  static bool same_bits(const Values& a, const Values& b) {
    return a.empty() || std::memcmp(a.data(), b.data(), a.size() * sizeof(double)) == 0;
  }

  [[nodiscard]] bool is_activation(std::size_t i) const {
    const Operand operand = kOperands.at(i);
    return (operand == Operand::x || operand == Operand::y || operand == Operand::history ||
            operand == Operand::primal) &&
           !is_written(problem_, operand);
  }

  void fill(std::size_t seed, double outlier) {
    std::mt19937_64 engine(seed);
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      const View shape = view(problem_, kOperands.at(i));
      Values values(shape.elements());
      for (double& value : values) value = draw(data_, engine);
      std::mt19937_64 places(seed + i);
      if (!values.empty()) spoil(i, values, places, outlier);
      if (kOperands.at(i) == Operand::segments) values = random_offsets(problem_, places);
      tensors_[i].write(values);
      before_.at(i) = tensors_[i].read();  // As rounded, and as shared by a stride of zero.
    }
    expected_ = defined_results(problem_, before_);
  }

  void spoil(std::size_t tensor, Values& values, std::mt19937_64& engine, double outlier) const {
    const double nan = std::numeric_limits<double>::quiet_NaN();
    const auto any = [&]() -> double& { return values[engine() % values.size()]; };
    if (data_ == Data::non_finite && is_activation(tensor)) {
      any() = nan;
      if (kOperands.at(tensor) == Operand::x) values[engine() % 2 * (values.size() - 1)] = HUGE_VAL;
    }
    if (data_ == Data::non_finite_weights && tensor == static_cast<std::size_t>(Operand::w)) {
      any() = nan;
      any() = HUGE_VAL;
    }
    if (tensor != spoiled_) return;
    if (data_ == Data::outlier) any() = outlier;
    if (data_ == Data::all_nan) std::ranges::fill(values, nan);
    if (data_ != Data::overflowed) return;
    const std::array kinds{HUGE_VAL, -HUGE_VAL, HUGE_VAL, engine() % 2 == 0 ? HUGE_VAL : nan};
    for (std::size_t i = 0; i <= values.size() / 8; ++i) any() = kinds.at(i % kinds.size());
  }

  /// What is wrong with the results that the huge value does not reach, or nothing.
  [[nodiscard]] std::string compare_outside(std::size_t tensor, const Values& got,
                                            const Values& clean) const {
    for (std::size_t i = 0; i < got.size(); ++i) {
      if (std::isnan(reached_.at(tensor)[i]) || got[i] == clean[i]) continue;
      return concat("element ", i, " moves from ", clean[i], " to ", got[i]);
    }
    return {};
  }

  /// They are those of the result as the plan has rounded it. f32 holds a mean to half a unit in
  /// its last place, and each distance from it is off by as much.
  [[nodiscard]] std::string compare_moments(const AllValues& results) const {
    const Values& got = results[static_cast<std::size_t>(Operand::moments)];
    const Values& target = results[static_cast<std::size_t>(written(problem_))];
    const View shape{view(problem_, written(problem_)).sizes,
                     strides_of(dense_layout(problem_, written(problem_), Channels::first))};
    const DType dtype = dtype_of(problem_, Operand::moments);
    const double bound = error_bound(dtype, {});
    const double rounding = dtype == DType::f64 ? 0x1p-51 : 0x1p-22;
    const int64_t runs = slices(problem_, Operand::moments);
    const int64_t columns = runs * shape.sizes[1];
    for (int64_t column = 0; column < columns; ++column) {
      Values values;
      for (const int64_t at : offsets_in_column(shape, runs, column)) values.push_back(target[at]);
      const auto [mean, variance] = moments_of(values);
      const double got_mean = got[column];
      const double got_variance = got[columns + column];
      const double allowed = bound * std::sqrt(variance) + rounding * std::abs(mean);
      const bool is_right =
          std::isfinite(mean)
              ? std::abs(got_mean - mean) <= allowed &&
                    std::abs(std::sqrt(got_variance) - std::sqrt(variance)) <= allowed
              : !std::isfinite(got_mean) && !std::isfinite(got_variance);
      if (is_right) continue;
      return concat("column ", column, " has ", got_mean, " and ", got_variance, ", not ", mean,
                    " and ", variance);
    }
    return {};
  }

  AllValues run(const Plan& plan, int threads) {
    for (const std::size_t i : outputs_) {
      tensors_[i].write(problem_.accumulate ? before_.at(i) : Values());
    }
    const int64_t words = ceil_div(static_cast<int64_t>(plan.workspace_size()), 8);
    Guarded workspace({{1, 1, 1, 1, words}, {0, 0, 0, 0, 1}}, DType::f64, kWorkspaceAlignment,
                      device_);
    workspace.write({});
    plan.run(operands_, {static_cast<std::byte*>(workspace.data()), plan.workspace_size()},
             {.threads = threads});
    workspace.read();
    workspace_intact_ = workspace.intact();
    AllValues results;
    for (std::size_t i = 0; i < tensors_.size(); ++i) results.at(i) = tensors_[i].read();
    return results;
  }

  /// Whether the tap of the weight with this index meets x's padding anywhere.
  [[nodiscard]] bool meets_padding(std::size_t index) const {
    auto rest = static_cast<int64_t>(index);
    for (int a = kWidth; a >= kDepth; rest /= problem_.axes.at(a--).kernel) {
      const Axis& axis = problem_.axes.at(a);
      const int64_t first = rest % axis.kernel * axis.dilation - axis.pad;
      if (first < 0 || first + (axis.out - 1) * axis.stride >= axis.in) return true;
    }
    return false;
  }

  /// Whether a non-finite y may or may not reach this weight gradient, by meeting x's padding.
  [[nodiscard]] bool is_unspecified(std::size_t tensor, std::size_t index) const {
    if (kOperands.at(tensor) != Gradients(problem_.pass).w || !meets_padding(index)) return false;
    if (has_slope()) return !is_finite(data_);  // x reaches y's gradient too.
    const Values& y = before_[static_cast<std::size_t>(Operand::y)];
    const View shape = view(problem_, Operand::y);
    const int64_t plane = shape.sizes[2] * shape.sizes[3] * shape.sizes[4];
    const int64_t channel = static_cast<int64_t>(index) / (problem_.in_channels * taps(problem_));
    for (int64_t n = 0; n < problem_.batch; ++n) {
      const auto first = y.begin() + (n * shape.sizes[1] + channel) * plane;
      if (std::any_of(first, first + plane, [](double v) { return !std::isfinite(v); }))
        return true;
    }
    return false;
  }

  /// What any plain sum keeps, however it rounds: whole numbers, zeros, and a positive sign.
  [[nodiscard]] bool is_plausible(double got, double want) const {
    if (!keeps_whole_numbers(problem_)) return true;
    if (data_ == Data::offset) return want == 0 ? got == 0 : got > 0;
    if (!is_finite(data_) || !is_whole(data_)) return true;
    return got == std::round(got) && (data_ != Data::sparse || want != 0 || got == 0);
  }

  [[nodiscard]] std::string compare(std::size_t tensor, const Values& got, const Plan& plan) const {
    const Traits& traits = plan.traits();
    const Values& expected = expected_.at(tensor);
    // That may be the sum of the results as they were rounded.
    const bool is_of_rounded =
        kOperands.at(tensor) == Operand::daffine && size_of(problem_.dtype) == 2;
    const bool exact = is_whole(data_) && !is_of_rounded && keeps_whole_numbers(problem_) &&
                       !traits.vendor && !traits.transform && !rounds_twice(plan);
    double error = 0;
    double norm = 0;
    int64_t counted = 0;
    for (std::size_t i = 0; i < got.size(); ++i) {
      const double want = expected[i];
      if (std::isnan(got[i]) && !std::isnan(want) && is_unspecified(tensor, i)) continue;
      if (!traits.transform && !is_plausible(got[i], want)) {
        return concat("element ", i, " is ", got[i], ", where a plain sum gives ", want);
      }
      const bool differs = std::isfinite(want) != std::isfinite(got[i]) ||
                           (exact && (std::isnan(want) ? !std::isnan(got[i])
                                                       : got[i] != rounded(want, problem_.dtype)));
      if (differs) return concat("element ", i, " is ", got[i], ", not ", want);
      if (!std::isfinite(want)) continue;
      error += (got[i] - want) * (got[i] - want);
      norm += want * want;
      counted += want != 0 ? 1 : 0;
    }
    // Integers make sums of order one or more, so even a few of them can be judged.
    if (is_whole(data_)) norm = std::max(norm, 1.0 * kMinForNorm);
    if (!is_whole(data_) && counted < kMinForNorm) return {};
    const double relative = std::sqrt(error / norm);
    if (relative <= error_bound(problem_.dtype, traits)) return {};
    return concat("the relative error is ", relative);
  }

  Problem problem_;
  Device device_;
  Data data_ = Data::integers;
  std::deque<Guarded> tensors_;
  Operands operands_;
  std::vector<std::size_t> outputs_;
  AllValues before_;
  AllValues expected_;
  std::size_t spoiled_ = 0;
  AllValues reached_;                       ///< NaN where the huge value has a part.
  std::map<const Plan*, AllValues> clean_;  ///< Each plan's results on the random data.
  bool workspace_intact_ = true;
};

}  // namespace

int check_candidates(const Problem& problem, Device device, std::span<const Candidate> candidates) {
  const auto report = [&](const std::string& recipe, std::string_view fault) {
    ADD_FAILURE() << recipe << " on \"" << to_string(problem) << "\": " << fault;
  };
  std::list<Plan> plans;
  for (const Candidate& candidate : candidates) {
    try {
      if (auto executable = candidate.build()) {
        plans.emplace_back(problem, device, candidate, std::move(*executable));
      }
    } catch (const Error& error) {
      report(candidate.recipe, error.what());
    }
  }
  if (plans.empty()) return 0;
  const auto built = static_cast<int>(plans.size());

  Trial trial(problem, device);
  for (std::size_t kind = 0; kind < kDataNames.size() && !plans.empty(); ++kind) {
    const auto data = static_cast<Data>(kind);
    // Whether such a weight meets the padding of x is unspecified, and the weight pass reads none.
    if (data == Data::non_finite_weights && problem.pass != Pass::data && !is_two_passes(problem))
      continue;
    trial.load(data);
    std::erase_if(plans, [&](const Plan& plan) {
      const std::string fault = trial.applies_to(plan) ? trial.check(plan) : "";
      if (!fault.empty()) report(plan.recipe(), concat("on ", kDataNames.at(kind), ", ", fault));
      return !fault.empty();
    });
  }
  return built;
}

int check_solver(const Solver& solver, Device device, int count, std::uint64_t seed, double size) {
  const int most_draws = 500 * std::max(count, 40);  // Some solvers take few of them.
  // An adapter needs children. Any other solver is asked alone, which is quick.
  std::vector<Solver> solvers =
      solver.kind == Solver::Kind::adapter ? default_solvers() : std::vector{solver};
  for (Solver& each : solvers) {
    // This adapter steps in only where no kernel accumulates.
    if (solver.name == "accumulate" && each.kind != Solver::Kind::adapter)
      std::erase(each.supports, Feature::accumulate);
  }
  const Planner planner(solvers);
  const bool takes_modes = std::ranges::count(solver.supports, Feature::padding_modes) > 0;
  std::mt19937_64 engine(seed);
  std::vector<std::pair<Problem, Offer>> accepted;
  for (int draw = 0; draw < most_draws && std::ssize(accepted) < count; ++draw) {
    Problem problem = random_problem(engine);
    if (solver.name == "align") problem = misaligned(problem, engine);
    if (takes_modes && (solver.name == "pad" || draw % 4 == 1))
      problem = with_padding_modes(problem, engine);
    if ((solver.name == "epilogue" || solver.name == "prologue") && draw % 5 == 0)
      problem = misaligned(problem, engine);
    if (solver.name == "epilogue" || draw % 3 == 2)
      problem = with_epilogue(problem, solver, engine);
    if (is_for_sequences(solver) || draw % 7 == 3)
      problem = with_sequences(problem, solver, engine);
    if (solver.name == "moments" || draw % 5 < 2) problem = with_moments(problem, solver, engine);
    if (solver.name == "prologue" || draw % 11 < 5)
      problem = with_prologue(problem, solver, engine);
    if (draw % 13 < 6) problem = with_both_gradients(problem, solver);
    if (multiply_adds(problem) + bytes_moved(problem) / size_of(problem.dtype) > size) continue;
    // With little workspace, even a small problem is split.
    Policy policy = kAllowAll;
    if (draw % 2 == 1) policy.max_workspace = static_cast<std::size_t>(bytes_moved(problem));
    for (Explanation& answer : planner.explain(problem, device, policy)) {
      if (answer.solver != solver.name || answer.offer.candidates.empty()) continue;
      // Each of these candidates has kernels for all its margins too.
      std::vector<Candidate>& offered = answer.offer.candidates;
      if (offered.front().recipe.starts_with("pad(in_place")) offered.resize(1);
      accepted.emplace_back(problem, std::move(answer.offer));
    }
  }
  std::atomic<int> ran = 0;
  for_each_index(device, accepted.size(), [&](std::size_t i) {
    ran += check_candidates(accepted[i].first, device, accepted[i].second.candidates);
  });
  return ran;
}

}  // namespace faltung::testing
