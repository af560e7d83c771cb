// The solver `cpu.causal`: every pass of a causal depthwise filter, with its history and segments.
// It shares the tasks among the threads, and adds up their sums for the weights and the bias.
#include "backends/cpu/families/causal/worker.hpp"
#include "backends/cpu/passes/candidate.hpp"
#include "backends/cpu/solvers.hpp"

namespace faltung::cpu {
namespace {

template <class S>
class Kernel {
 public:
  explicit Kernel(const CausalScheme& scheme) : scheme_(scheme) {}

  /// Each task's sums for each tap and the bias, and then for each channel of its block.
  [[nodiscard]] std::size_t workspace_size() const {
    return sums_weights() ? scheme_.blocks * scheme_.splits * partial_ * sizeof(S) : 0;
  }

  void run(const Operands& operands, std::byte* workspace, const Context& context) const {
    S* const partials = reinterpret_cast<S*>(workspace);
    share_tasks(scheme_.blocks * scheme_.splits, context, [&](Tasks& tasks) {
      CausalWorker<S> worker(scheme_, operands, loops_);
      const Scratch<S> sums(shape_.filter_elements());
      while (const auto task = tasks.next()) {
        std::fill_n(sums.data(), shape_.filter_elements(), S{0});
        worker.run(*task / scheme_.splits, *task % scheme_.splits,
                   sums_weights() ? sums.data() : nullptr);
        if (sums_weights()) fold_lanes(sums.data(), partials + *task * partial_);
      }
    });
    if (!sums_weights()) return;
    share_tasks(scheme_.blocks, context, [&](Tasks& tasks) {
      while (const auto block = tasks.next())
        finish(*block, partials + *block * scheme_.splits * partial_, operands);
    });
  }

 private:
  [[nodiscard]] bool sums_weights() const { return scheme_.has_dw || scheme_.has_db; }

  void fold_lanes(const S* sums, S* partial) const {
    std::fill_n(partial, partial_, S{0});
    for (int64_t c = 0; c < shape_.channels; c += shape_.strip_channels()) {
      for (int64_t k = 0; k <= shape_.taps; ++k) {
        for (int lane = 0; lane < shape_.lanes; ++lane) {
          partial[k * shape_.channels + c + (shape_.pixels ? lane : 0)] += *sums++;
        }
      }
    }
  }

  /// Adds the splits in order, and rounds once.
  void finish(int64_t block, S* total, const Operands& operands) const {
    for (int64_t i = 0; i < partial_; ++i) {
      double sum = 0;
      for (int64_t split = 0; split < scheme_.splits; ++split) sum += total[split * partial_ + i];
      total[i] = static_cast<S>(sum);
    }
    const Problem& problem = scheme_.problem;
    const int64_t first = block * shape_.channels;
    const auto store = [&](Operand operand, int64_t Layout::* channel, int64_t tap, int64_t taps) {
      const Layout layout = layout_of(problem, operand);
      Transfer()
          .along({std::min(shape_.channels, problem.groups - first), layout.*channel, 1})
          .along({taps, layout.spatial[kWidth], shape_.channels})
          .store(total + tap * shape_.channels,
                 Elements{member(operands, operand), {problem.dtype}} + first * layout.*channel,
                 /*add=*/false);
    };
    if (scheme_.has_dw) store(scheme_.to.w, &Layout::outer, 0, shape_.taps);
    if (scheme_.has_db) store(scheme_.to.bias, &Layout::channel, shape_.taps, 1);
  }

  CausalScheme scheme_;
  CausalShape shape_ = scheme_.shape;
  int64_t partial_ = (shape_.taps + 1) * shape_.channels;
  CausalLoops<S> loops_ = causal_loops<S>();
};

}  // namespace

Offer offer_causal(const Request& request) {
  const Problem& problem = request.problem;
  if (const std::string_view why = refusal_of_causal_family(problem); !why.empty())
    return Offer::decline(std::string(why));
  const CausalScheme scheme(problem);
  return {
      {candidate_for<Kernel>(scheme.shape.pixels ? "pixels" : "planes", scheme.seconds(), scheme)}};
}

}  // namespace faltung::cpu
