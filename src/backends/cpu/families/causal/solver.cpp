// The solver `cpu.causal`: every pass of a causal depthwise filter, with its history and segments.
//
// A task is a block of channels and a stretch of positions. It goes through that in pieces, each of
// which lies in one segment and fits a tile. So the loops meet no boundary: what lies before a
// segment is loaded from its history, or cleared. The backward pass reads x and dy once, and is
// bound by memory and the activation.
#include <memory>

#include "backends/cpu/families/causal/tile.hpp"
#include "backends/cpu/passes/candidate.hpp"
#include "backends/cpu/solvers.hpp"
#include "backends/sequence_map.hpp"
#include "problem/shape.hpp"

namespace faltung::cpu {
namespace {

constexpr int64_t kTileElements = 16 << 10;
constexpr int64_t kTasksPerThread = 4;
/// A task's sums take at most this many positions, which bounds their rounding errors.
constexpr int64_t kLongestStretch = 1 << 16;

struct Scheme {
  explicit Scheme(const Problem& given) : problem(given) {
    const int64_t taps = problem.axes[kWidth].kernel;
    const int lanes = current_processor().lanes(problem.dtype);
    const bool pixels = nearest_order(problem, Operand::x) == Channels::last || length == 1;
    piece = std::min(length, pixels ? std::max<int64_t>(32, 8 * taps) : 2048);
    const int64_t width = pixels ? lanes : 1;
    // Filters are loaded for each task, and in planes each weight fills a vector.
    const int64_t most = kTileElements / std::max(piece, pixels ? taps : taps * lanes);
    shape = {pixels, lanes, taps, round_up(std::clamp<int64_t>(most, 1, problem.groups), width),
             piece + 3 * taps};
    blocks = ceil_div(problem.groups, shape.channels);
    const int64_t wanted = std::max(ceil_div(kTasksPerThread * planned_threads(), blocks),
                                    ceil_div(positions, kLongestStretch));
    stretch = round_up(ceil_div(positions, wanted), piece);
    splits = ceil_div(positions, stretch);
  }

  [[nodiscard]] double seconds() const {
    constexpr double kBytesPerSecond = 20e9;
    constexpr double kVectorsPerSecond = 5e9;
    return 2e-6 + bytes_moved(problem) / kBytesPerSecond +
           multiply_adds(problem) / shape.lanes / kVectorsPerSecond;
  }

  Problem problem;
  int64_t length = problem.axes[kWidth].in;
  int64_t positions = problem.batch * length;  ///< Stretches run on from one sample to the next.
  CausalShape shape{};
  int64_t piece, blocks, stretch, splits;
  Gradients to{problem.pass};
  bool has_dx = has_elements(problem, to.x);
  bool has_dhistory = has_elements(problem, to.history);
  bool has_dw = has_elements(problem, to.w);
  bool has_db = has_elements(problem, to.bias);
};

/// Positions `begin` to `end` of one sequence, which itself lies from `start` to `stop`.
struct Piece {
  int64_t sample, history_row, start, begin, end, stop;
};

template <class S>
class Worker {
 public:
  Worker(const Scheme& scheme, const Operands& operands, const CausalLoops<S>& loops)
      : scheme_(scheme), operands_(operands), loops_(loops) {}

  /// `sums` is laid out like the filters.
  void run(int64_t block, int64_t split, S* sums) {
    first_channel_ = block * shape_.channels;
    channels_ = std::min(shape_.channels, problem_.groups - first_channel_);
    if (problem_.pass != Pass::weight && block != std::exchange(loaded_block_, block)) {
      filters_.load(sequence(Operand::w),
                    problem_.bias == Bias::none ? Sequence() : sequence(Operand::bias), channels_);
      has_finite_weights_ = !scheme_.has_dx || filters_.are_finite();
    }
    const Segments segments{static_cast<const int*>(operands_.segments),
                            static_cast<int>(std::max<int64_t>(problem_.segments, 1)),
                            scheme_.length};
    if (scheme_.has_dhistory && split == 0) clear_unused_histories(segments);
    const int64_t end = std::min((split + 1) * scheme_.stretch, scheme_.positions);
    for (int64_t at = split * scheme_.stretch; at < end;) {
      const int64_t sample = at / scheme_.length;
      const int64_t begin = at % scheme_.length;
      const int segment = segments.find(begin);
      const int64_t stop = segments.start(segment + 1);
      const int64_t count = std::min({scheme_.piece, stop - begin, end - at});
      const Piece piece{sample, sample + segment, segments.start(segment),
                        begin,  begin + count,    stop};
      problem_.pass == Pass::forward ? forward(piece) : backward(piece, sums);
      at += count;
    }
  }

 private:
  [[nodiscard]] Sequence sequence(Operand operand, int64_t row = 0) const {
    const Layout layout = layout_of(problem_, operand);
    const int64_t channel = operand == Operand::w ? layout.outer : layout.channel;
    return {Elements{member(operands_, operand), problem_.dtype} +
                (row * layout.outer + first_channel_ * channel),
            channel, layout.spatial[kWidth]};
  }

  template <class Visit>
  void for_each_strip(const Visit& visit) const {
    for (int64_t c = 0; c < channels_; c += shape_.strip_channels())
      visit(c / shape_.strip_channels(), c);
  }

  /// The tile starts with the first position of the piece's first window.
  void load_windows(const Piece& piece, int64_t end) const {
    const int64_t before = std::max<int64_t>(piece.start - (piece.begin - pad_), 0);
    if (problem_.history) {
      x_.load(sequence(Operand::history, piece.history_row), channels_, pad_ - before, before, 0);
    } else {
      x_.clear(0, before);
    }
    const int64_t first = piece.begin - pad_ + before;
    x_.load(sequence(Operand::x, piece.sample), channels_, first, end - first, before);
  }

  void forward(const Piece& piece) const {
    const int64_t count = piece.end - piece.begin;
    load_windows(piece, piece.end);
    for_each_strip([&](int64_t strip, int64_t c) {
      loops_.filter(x_.strip(count), filters_.forward(strip, problem_.activation), x_.at(c, 0),
                    y_.at(c, 0));
    });
    y_.store(sequence(Operand::y, piece.sample), channels_, piece.begin, count, 0);
  }

  /// The gradients lie in y's tile from `pad_` on, and the piece's dx needs `pad_` more than its
  /// own.
  void backward(const Piece& piece, S* sums) const {
    const int64_t count = piece.end - piece.begin;
    const int64_t known =
        std::min(piece.end + (scheme_.has_dx ? pad_ : 0), piece.stop) - piece.begin;
    if (problem_.pass != Pass::data) load_windows(piece, piece.begin + known);
    y_.load(sequence(Operand::y, piece.sample), channels_, piece.begin, known, pad_);
    for_each_strip([&](int64_t strip, int64_t c) {
      if (problem_.activation) {
        loops_.slope(x_.strip(known), filters_.forward(strip, problem_.activation), x_.at(c, 0),
                     y_.at(c, pad_));
      }
      if (sums != nullptr) {
        loops_.correlate(x_.strip(count), x_.at(c, 0), y_.at(c, pad_),
                         sums + strip * (pad_ + 2) * shape_.lanes);
      }
    });
    if (scheme_.has_dx) data(piece, known);
  }

  /// The history's positions are further ones before the segment, whose own gradients are zero.
  void data(const Piece& piece, int64_t known) const {
    const int64_t count = piece.end - piece.begin;
    const int64_t first = scheme_.has_dhistory && piece.begin == piece.start ? 0 : pad_;
    y_.clear(first, pad_ - first);
    y_.clear(pad_ + known, count + pad_ - known);
    if (has_finite_weights_) {
      for_each_strip([&](int64_t strip, int64_t c) {
        loops_.filter(x_.strip(pad_ + count - first), filters_.flipped(strip), y_.at(c, first),
                      x_.at(c, first));
      });
    } else {
      data_without_zeros(first, pad_ + count, pad_ + known);
    }
    x_.store(sequence(scheme_.to.x, piece.sample), channels_, piece.begin, count, pad_);
    if (scheme_.has_dhistory)
      x_.store(sequence(scheme_.to.history, piece.history_row), channels_, 0, pad_ - first, 0);
  }

  /// A weight that is not finite must not meet the zeros around the gradients.
  void data_without_zeros(int64_t first, int64_t end, int64_t known_end) const {
    for (int64_t c = 0; c < channels_; ++c) {
      for (int64_t place = first; place < end; ++place) {
        S sum = 0;
        for (int64_t at = std::max(place, pad_); at < std::min(place + pad_ + 1, known_end); ++at) {
          sum += filters_.weight(c, pad_ - (at - place)) * *y_.at(c, at);
        }
        *x_.at(c, place) = sum;
      }
    }
  }

  void clear_unused_histories(const Segments& segments) const {
    x_.clear(0, pad_);
    for (int i = 0; i < segments.count; ++i) {
      if (segments.start(i) == segments.start(i + 1))
        x_.store(sequence(scheme_.to.history, i), channels_, 0, pad_, 0);
    }
  }

  const Scheme& scheme_;
  const Operands& operands_;
  const CausalLoops<S>& loops_;
  const Problem& problem_ = scheme_.problem;
  const CausalShape& shape_ = scheme_.shape;
  int64_t pad_ = shape_.taps - 1;
  CausalTile<S> x_{shape_};
  CausalTile<S> y_{shape_};
  CausalFilters<S> filters_{shape_};
  int64_t loaded_block_ = -1;
  int64_t first_channel_ = 0;
  int64_t channels_ = 0;
  bool has_finite_weights_ = true;
};

template <class S>
class Kernel {
 public:
  explicit Kernel(const Scheme& scheme) : scheme_(scheme) {}

  /// Each task's sums for each tap and the bias, and then for each channel of its block.
  [[nodiscard]] std::size_t workspace_size() const {
    return sums_weights() ? scheme_.blocks * scheme_.splits * partial_ * sizeof(S) : 0;
  }

  void run(const Operands& operands, std::byte* workspace, const Context& context) const {
    S* const partials = reinterpret_cast<S*>(workspace);
    share_tasks(scheme_.blocks * scheme_.splits, context, [&](Tasks& tasks) {
      Worker<S> worker(scheme_, operands, loops_);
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
                 Elements{member(operands, operand), problem.dtype} + first * layout.*channel,
                 /*add=*/false);
    };
    if (scheme_.has_dw) store(scheme_.to.w, &Layout::outer, 0, shape_.taps);
    if (scheme_.has_db) store(scheme_.to.bias, &Layout::channel, shape_.taps, 1);
  }

  Scheme scheme_;
  CausalShape shape_ = scheme_.shape;
  int64_t partial_ = (shape_.taps + 1) * shape_.channels;
  CausalLoops<S> loops_ = causal_loops<S>();
};

}  // namespace

Offer offer_causal(const Request& request) {
  const Problem& problem = request.problem;
  if (const std::string_view why = refusal_of_causal_family(problem); !why.empty())
    return Offer::decline(std::string(why));
  const Scheme scheme(problem);
  return {
      {candidate_for<Kernel>(scheme.shape.pixels ? "pixels" : "planes", scheme.seconds(), scheme)}};
}

}  // namespace faltung::cpu
