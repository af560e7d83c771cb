// The phases of norm_sets.hpp on the CPU. A strip is summed in the accumulator's type, and all that
// follows is in fp64.
#include "backends/cpu/families/norm/phases.hpp"

#include <cmath>

#include "backends/cpu/families/norm/tiling.hpp"
#include "backends/cpu/threads.hpp"
#include "problem/scalars.hpp"
#include "support/text.hpp"

namespace faltung::cpu {
namespace {

using enum NormOperand;

template <class T>
struct HostScalars {
  using Sum = double;

  static double get(const void* vector, bool narrow, int64_t index) {
    if (narrow) return static_cast<double>(static_cast<const T*>(vector)[index]);
    return static_cast<const Accumulator<T>*>(vector)[index];
  }
  static void put(void* vector, bool narrow, int64_t index, double value) {
    if (narrow) {
      static_cast<T*>(vector)[index] = T(value);
    } else {
      static_cast<Accumulator<T>*>(vector)[index] = static_cast<Accumulator<T>>(value);
    }
  }
  static double inverse_root(double value) { return 1 / std::sqrt(value); }
};

template <class T>
struct Scheme {
  Norm norm;
  NormTiling tiling;
  NormWorkspace workspace;
  NormLoops<Accumulator<T>> loops;
};

/// One thread's part in a run.
template <class T>
class Phases {
 public:
  Phases(const Scheme<T>& scheme, const NormOperands& operands, std::byte* workspace)
      : scheme_(scheme),
        norm_(scheme.norm),
        operands_(operands),
        workspace_(workspace),
        sets_(sets_by(scheme.workspace.layout)),
        arrays_(kArrays * scheme.tiling.strip_columns()) {
    const auto array = [&](int i) { return arrays_.data() + i * scheme.tiling.strip_columns(); };
    work_ = {operands, norm_.activation, array(0), array(1), array(2),
             array(3), array(4),         array(5), array(6)};
  }

  void sum(const NormTask& task) {
    if (has_given_partials(norm_)) return;
    // With x's own statistics, dx must wait for the sums.
    work_.operands[dx] = norm_.trains() ? nullptr : operands_[dx];
    each_run_of_columns(task, [&](int64_t first, int64_t count) {
      norm_.backward ? sum_products(task, first, count) : sum_moments(task, first, count);
    });
  }

  /// Each of the task's sets that starts in its columns.
  void merge(const NormTask& task) const {
    const int64_t end = std::min(task.end_column, norm_.channels);
    for (int64_t channel = round_up(task.first_column, norm_.group_size);
         task.split == 0 && channel < end; channel += norm_.group_size) {
      const int64_t set = sets_.set_of(task.slice, channel);
      norm_.backward ? merge_set<Products<double>>(scheme_.workspace.layout, set)
                     : merge_set<Moments<double>>(scheme_.workspace.layout, set);
    }
  }

  void merge_parameter_gradients() const {
    const SetLayout layout = scheme_.workspace.layout.by_parameter();
    for (int64_t set = 0; set < layout.sets; ++set) merge_set<Products<double>>(layout, set);
  }

  void apply(const NormTask& task) {
    if (!norm_.backward && !norm_.has(y)) return;
    work_.operands[dx] = operands_[dx];
    const auto loop = norm_.backward ? scheme_.loops.apply_gradient : scheme_.loops.apply;
    each_run_of_columns(task, [&](int64_t first, int64_t count) {
      for (int64_t i = 0; i < count; ++i) {
        const int64_t channel = (first + i) % norm_.channels;
        Coefficients<double> column = sets_.coefficients(task.slice, channel, norm_.backward);
        if (norm_.backward) sets_.complete(column, task.slice, channel);
        if (!norm_.trains() && task.split == 0 && channel == first + i) {
          sets_.save(channel, column.mean, column.invstd);
        }
        set_coefficients(i, column);
      }
      scheme_.tiling.each_strip(task, first, [&](const Strip& strip) { loop(work_, strip); });
    });
  }

 private:
  using S = Accumulator<T>;
  using Sets = NormSets<HostScalars<T>>;

  static constexpr int kArrays = 7;
  static constexpr int kLookedAt = 8;  ///< One part in so many of the first strip.

  [[nodiscard]] Sets sets_by(const SetLayout& layout) const {
    return {operands_, layout, workspace_, workspace_ + scheme_.workspace.partials_offset};
  }

  template <class Visit>
  void each_run_of_columns(const NormTask& task, const Visit& visit) const {
    const int64_t most = scheme_.tiling.strip_columns();
    for (int64_t first = task.first_column; first < task.end_column; first += most) {
      visit(first, std::min(most, task.end_column - first));
    }
  }

  /// The columns of a folded row are as many parts, one after another.
  template <class Partial>
  [[nodiscard]] Partial* partials_from(const NormTask& task, int64_t column) const {
    return &sets_.template partial<Partial>(task.slice, task.split * scheme_.tiling.fold, column);
  }

  void set_coefficients(int64_t i, const Coefficients<double>& column) const {
    work_.mean[i] = static_cast<S>(column.mean);
    work_.scale[i] = static_cast<S>(column.scale);
    work_.shift[i] = static_cast<S>(column.shift);
    work_.slope[i] = static_cast<S>(column.slope);
    work_.offset[i] = static_cast<S>(column.offset);
  }

  void sum_strip(typename NormLoops<S>::Loop loop, const Strip& strip, int64_t count) const {
    std::fill_n(work_.sums, count, 0);
    std::fill_n(work_.products, count, 0);
    loop(work_, strip);
  }

  /// Distances are taken from the mean so far. For the first strip, a look at its start guesses
  /// that.
  void sum_moments(const NormTask& task, int64_t first, int64_t count) const {
    auto* const partials = partials_from<Moments<double>>(task, first);
    std::fill_n(partials, count, Moments<double>());
    scheme_.tiling.each_strip(task, first, [&](const Strip& strip) {
      const auto size = static_cast<double>(strip.rows * strip.length / count);
      if (partials->count == 0) {
        const T* const row = static_cast<const T*>(operands_[x]) + strip.first;
        for (int64_t i = 0; i < count; ++i) work_.mean[i] = static_cast<S>(row[i]);
        Strip look = strip;
        look.rows = ceil_div(strip.rows, kLookedAt);
        if (scheme_.tiling.planes && strip.rows == 1)
          look.length = ceil_div(strip.length, kLookedAt);
        sum_strip(scheme_.loops.sum_distances, look, count);
        const auto seen = static_cast<S>(look.rows * look.length / count);
        for (int64_t i = 0; i < count; ++i) work_.mean[i] += work_.sums[i] / seen;
      }
      sum_strip(scheme_.loops.sum_distances, strip, count);
      for (int64_t i = 0; i < count; ++i) {
        const double distance = work_.sums[i] / size;
        partials[i].merge(
            {size, work_.mean[i] + distance, work_.products[i] - work_.sums[i] * distance});
        work_.mean[i] = static_cast<S>(partials[i].mean);
      }
    });
  }

  void sum_products(const NormTask& task, int64_t first, int64_t count) const {
    const auto coefficients = [&](int64_t i) {
      return sets_.coefficients(task.slice, (first + i) % norm_.channels, /*backward=*/true);
    };
    auto* const partials =
        has_partials(norm_) ? partials_from<Products<double>>(task, first) : nullptr;
    const int64_t kept = partials != nullptr ? count : 0;
    for (int64_t i = 0; i < count; ++i) set_coefficients(i, coefficients(i));
    std::fill_n(partials, kept, Products<double>());
    scheme_.tiling.each_strip(task, first, [&](const Strip& strip) {
      sum_strip(scheme_.loops.sum_products, strip, count);
      for (int64_t i = 0; i < kept; ++i) partials[i].merge({work_.sums[i], work_.products[i]});
    });
    for (int64_t i = 0; i < kept; ++i) partials[i].product *= coefficients(i).invstd;
  }

  template <class Partial>
  void merge_set(const SetLayout& layout, int64_t set) const {
    const Sets sets = sets_by(layout);
    Partial total;
    for (int64_t i = 0; i < layout.partials_per_set(); ++i) {
      total.merge(sets.template partial_of_set<Partial>(set, i));
    }
    sets.finish(set, total);
  }

  const Scheme<T>& scheme_;
  const Norm& norm_;
  const NormOperands& operands_;
  std::byte* workspace_;
  Sets sets_;
  Scratch<S> arrays_;
  StripWork<S> work_;
};

template <class T>
void run(const Scheme<T>& scheme, const NormOperands& operands, std::byte* workspace,
         const Context& context) {
  const Norm& norm = scheme.norm;
  const auto each_task = [&](auto... phase) {
    share_tasks(scheme.tiling.tasks(), context, [&](Tasks& tasks) {
      Phases<T> phases(scheme, operands, workspace);
      while (const auto index = tasks.next()) ((phases.*phase)(scheme.tiling.task(*index)), ...);
    });
  };
  using P = Phases<T>;
  const bool has_all_phases = norm.trains() && (!norm.backward || norm.has(dx));
  if (!has_all_phases) {
    each_task(norm.backward ? &P::sum : &P::apply);
  } else if (scheme.tiling.is_whole()) {
    each_task(&P::sum, &P::merge, &P::apply);
  } else {
    each_task(&P::sum);
    each_task(&P::merge);
    each_task(&P::apply);
  }
  if (merges_parameters_apart(norm)) P(scheme, operands, workspace).merge_parameter_gradients();
}

}  // namespace

NormCandidate norm_candidate(const Norm& norm) {
  const NormTiling tiling(norm);
  const NormWorkspace workspace(norm, tiling.splits * tiling.fold, sizeof(double));
  const auto build = [=] {
    return visit_dtype(norm.dtype, [&]<class T>(T) -> NormFunction {
      const Scheme<T> scheme{norm, tiling, workspace,
                             norm_loops<Accumulator<T>>(norm, tiling.planes)};
      return std::bind_front(run<T>, scheme);
    });
  };
  return {.recipe = concat("cpu.norm[", tiling.planes ? "planes," : "pixels,",
                           tiling.is_whole() ? "whole" : concat("splits=", tiling.splits), ']'),
          .workspace_size = workspace.bytes,
          .build = build};
}

}  // namespace faltung::cpu
