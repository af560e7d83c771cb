// One task of `cpu.causal`. It goes through its stretch in pieces, each of which lies in one
// segment and fits a tile. So the loops meet no boundary: what lies before a segment is loaded from
// its history, or cleared. The backward pass reads x and dy once, and is bound by memory and the
// activation.
#pragma once

#include "backends/cpu/families/causal/scheme.hpp"

namespace faltung::cpu {

template <class S>
class CausalWorker {
 public:
  CausalWorker(const CausalScheme& scheme, const Operands& operands, const CausalLoops<S>& loops)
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
  /// Positions `begin` to `end` of one sequence, which itself lies from `start` to `stop`.
  struct Piece {
    int64_t sample, history_row, start, begin, end, stop;
  };

  [[nodiscard]] Sequence sequence(Operand operand, int64_t row = 0) const {
    const Layout layout = layout_of(problem_, operand);
    const int64_t channel = operand == Operand::w ? layout.outer : layout.channel;
    return {Elements{member(operands_, operand), {problem_.dtype}} +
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

  const CausalScheme& scheme_;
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

}  // namespace faltung::cpu
