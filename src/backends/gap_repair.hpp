// Takes the gaps between joined sequences out of a gradient again.
//
// Joined sequences have windows in their gaps, where y's gradient is zero. The weight pass
// multiplies those zeros by x, and the data pass by w, so a factor that is not finite gives a NaN
// that the definition lacks. Every other result is right as it is. The repair works on one channel
// of x at a time: it sees whether that can have happened, and only then sums the channel's NaNs
// again without the gaps. On finite data it reads the weights or their gradient, and nothing else.
//
// GPU kernels compile this file too, so it includes no standard header.
#pragma once

#include "backends/sequence_map.hpp"

namespace faltung {

/// A data or weight pass that has run on joined sequences, at batch 1.
struct GapRepair {
  /// PaddingMode, in the same order.
  enum class Mode : unsigned char { zeros, reflect, replicate, circular };

  struct Axis {
    long long in, out, kernel, stride, dilation, pad;
    Mode mode;

    /// The position of x that a window's tap meets, or a negative number for a zero of padding.
    [[nodiscard]] constexpr long long met(long long window, long long tap) const {
      const long long position = window * stride + tap * dilation - pad;
      if (position >= 0 && position < in) return position;
      if (mode == Mode::zeros) return -1;
      if (mode == Mode::replicate || in == 1) return position < 0 ? 0 : in - 1;
      const long long period = mode == Mode::circular ? in : 2 * (in - 1);
      const long long phase = (position % period + period) % period;
      return phase < in ? phase : period - phase;
    }
  };

  struct Index {
    long long outer, channel, at[3];
  };

  struct Strides {
    long long outer, channel, spatial[3];

    [[nodiscard]] constexpr long long of(const Index& index) const {
      return index.outer * outer + index.channel * channel + index.at[0] * spatial[0] +
             index.at[1] * spatial[1] + index.at[2] * spatial[2];
    }
  };

  long long groups, in_channels, out_channels;
  Axis axes[3];
  int along;        ///< The axis of the sequences.
  SequenceMap map;  ///< How y was joined.
  Strides x, w, y;
  Strides before;  ///< Of a copy of what the pass added to, if it accumulated.
  bool writes_w;
  bool accumulates;
};

/// One thread's share of the repair of one channel. `Access` has `load(tensor, offset)` and
/// `store(tensor, offset, value)` in fp64, for addresses of any alignment.
template <class Access>
class ChannelRepair {
 public:
  struct Tensors {
    void *x, *w, *y, *before, *segments;
  };

  /// The channel has `lanes` threads, of which this is number `lane`.
  constexpr ChannelRepair(const GapRepair& pass, const Tensors& tensors, long long channel,
                          int lane, int lanes)
      : pass_(pass),
        tensors_(tensors),
        map_(pass.map),
        channel_(channel),
        own_channel_(channel % pass.in_channels),
        first_filter_(channel / pass.in_channels * pass.out_channels),
        lane_(lane),
        lanes_(lanes) {
    map_.segments.offsets = static_cast<const int*>(tensors.segments);
  }

  /// `any(flag)` says whether the flag is set in any of the channel's threads.
  template <class Any>
  constexpr void run(const Any& any) const {
    if (!any(has_non_finite_weight())) return;
    if (!pass_.writes_w) {
      for_each_beside_gaps([&](const Index& index) { mend(tensors_.x, pass_.x, index); });
      return;
    }
    // Mostly it is y's gradient that has overflowed, and the gaps have then done no harm.
    bool found = false;
    for_each_beside_gaps(
        [&](const Index& index) { found |= is_non_finite(tensors_.x, pass_.x, index); });
    if (!any(found)) return;
    const auto& [depth, height, width] = pass_.axes;
    for_each_share(pass_.out_channels, {depth.kernel, height.kernel, width.kernel},
                   [&](Index index) {
                     index.outer += first_filter_;
                     index.channel = own_channel_;
                     mend(tensors_.w, pass_.w, index);
                   });
  }

 private:
  using Index = GapRepair::Index;
  using Strides = GapRepair::Strides;

  /// The three elements that make up one term of the formula.
  struct Term {
    Index x, w, y;
  };

  static constexpr bool is_non_finite(const void* tensor, const Strides& strides,
                                      const Index& index) {
    return is_nan(0 * Access::load(tensor, strides.of(index)));
  }
  static constexpr bool is_nan(double value) { return value != value; }

  /// This is all that runs on finite data, so it has no division.
  [[nodiscard]] constexpr bool has_non_finite_weight() const {
    bool found = false;
    for (long long k = lane_; k < pass_.out_channels; k += lanes_) {
      for (long long d = 0; d < pass_.axes[0].kernel; ++d) {
        for (long long h = 0; h < pass_.axes[1].kernel; ++h) {
          for (long long w = 0; w < pass_.axes[2].kernel; ++w) {
            found |=
                is_non_finite(tensors_.w, pass_.w, {first_filter_ + k, own_channel_, {d, h, w}});
          }
        }
      }
    }
    return found;
  }

  /// Visits this thread's share of so many rows of positions.
  template <class Visit>
  constexpr void for_each_share(long long rows, const long long (&extents)[3],
                                const Visit& visit) const {
    for (long long i = lane_; i < rows * extents[0] * extents[1] * extents[2]; i += lanes_) {
      Index index{.outer = i};
      for (int a = 2; a >= 0; --a) {
        index.at[a] = index.outer % extents[a];
        index.outer /= extents[a];
      }
      visit(index);
    }
  }

  /// Visits this thread's share of the elements of x that the gaps' windows span.
  template <class Visit>
  constexpr void for_each_beside_gaps(const Visit& visit) const {
    const GapRepair::Axis& axis = pass_.axes[pass_.along];
    const auto start_of_gap = [&](int gap) {
      if (gap == map_.segments.count - 1) return axis.in;
      return (map_.segments.start(gap + 1) + gap * map_.gap) * axis.stride;
    };
    long long extents[3] = {pass_.axes[0].in, pass_.axes[1].in, pass_.axes[2].in};
    extents[pass_.along] = (map_.gap - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1;
    for_each_share(map_.segments.count - 1, extents, [&](Index index) {
      const auto gap = static_cast<int>(index.outer);
      const long long position = index.at[pass_.along] += start_of_gap(gap);
      // What two gaps span belongs to the later one.
      if (position >= start_of_gap(gap + 1) || position >= axis.in) return;
      index.outer = 0;
      index.channel = channel_;
      visit(index);
    });
  }

  constexpr void mend(void* target, const Strides& strides, const Index& index) const {
    if (!is_nan(Access::load(target, strides.of(index)))) return;
    double sum = pass_.accumulates ? Access::load(tensors_.before, pass_.before.of(index)) : 0;
    Term term{.x = {.channel = channel_}, .w = {.channel = own_channel_}};
    add_terms<0>(index, term, sum);
    Access::store(target, strides.of(index), sum);
  }

  /// Adds a result's terms, for every position on the axes from kAxis on. It stops at a NaN.
  template <int kAxis>
  constexpr void add_terms(const Index& result, Term& term, double& sum) const {
    const GapRepair::Axis& axis = pass_.axes[kAxis];
    const long long own = result.at[kAxis];
    // Unless the padding repeats it, an element of x meets each tap in one window at most.
    const bool is_met_once = !pass_.writes_w && axis.mode == GapRepair::Mode::zeros;
    const long long end_tap = pass_.writes_w ? own + 1 : axis.kernel;
    for (long long tap = pass_.writes_w ? own : 0; tap < end_tap; ++tap) {
      const long long first =
          is_met_once ? (own + axis.pad - tap * axis.dilation) / axis.stride : 0;
      const long long end = is_met_once && first < axis.out ? first + 1 : axis.out;
      for (long long window = first < 0 ? 0 : first; window < end && !is_nan(sum); ++window) {
        const long long met = axis.met(window, tap);
        if (pass_.writes_w ? met < 0 : met != own) continue;
        if (kAxis == pass_.along && is_in_gap(window)) continue;
        term.x.at[kAxis] = met;
        term.w.at[kAxis] = tap;
        term.y.at[kAxis] = window;
        if constexpr (kAxis < 2) {
          add_terms<kAxis + 1>(result, term, sum);
        } else {
          sum += products(result, term);
        }
      }
    }
  }

  /// A weight has one product at a position, and an element of x has one for each filter.
  [[nodiscard]] constexpr double products(const Index& result, Term term) const {
    const auto times_y = [&](const void* tensor, long long offset, long long filter) {
      term.y.channel = filter;
      return Access::load(tensor, offset) * Access::load(tensors_.y, pass_.y.of(term.y));
    };
    if (pass_.writes_w) return times_y(tensors_.x, pass_.x.of(term.x), result.outer);
    double sum = 0;
    for (long long k = 0; k < pass_.out_channels && !is_nan(sum); ++k) {
      term.w.outer = first_filter_ + k;
      sum += times_y(tensors_.w, pass_.w.of(term.w), term.w.outer);
    }
    return sum;
  }

  [[nodiscard]] constexpr bool is_in_gap(long long window) const {
    return map_.source_of(0, window).from == SequenceMap::Source::From::zero;
  }

  const GapRepair& pass_;
  Tensors tensors_;
  SequenceMap map_;
  long long channel_;
  long long own_channel_;   // Within its group.
  long long first_filter_;  // Of its group.
  int lane_;
  int lanes_;
};

}  // namespace faltung
