// Some channels of a sequence in a thread's scratch memory, and their filters.
//
// A tile has the order of the tensors, so that loading it moves whole cache lines. In planes each
// channel is a row, and in pixels each position is one.
#pragma once

#include <algorithm>
#include <cmath>

#include "backends/cpu/families/causal/kernel.hpp"
#include "backends/cpu/simd/processor.hpp"
#include "backends/cpu/threads.hpp"
#include "backends/cpu/tiles/transfer.hpp"

namespace faltung::cpu {

/// Some channels of one row of a tensor, from position zero.
struct Sequence {
  Elements first;
  int64_t channel = 0;
  int64_t position = 0;
};

struct CausalShape {
  bool pixels;
  int lanes;
  int64_t taps;
  int64_t channels;  ///< In pixels, a multiple of the lanes.
  int64_t positions;

  /// A strip is one vector's channels in pixels, and one channel in planes.
  [[nodiscard]] int64_t strip_channels() const { return pixels ? lanes : 1; }
  [[nodiscard]] int64_t strips() const { return channels / strip_channels(); }
  /// The elements of a vector for each tap and one for the bias, in every strip.
  [[nodiscard]] int64_t filter_elements() const { return strips() * (taps + 1) * lanes; }
};

template <class S>
class CausalTile {
 public:
  explicit CausalTile(const CausalShape& shape) : shape_(shape) {
    std::fill_n(memory_.data(), size_, S{0});  // Idle lanes must hold no subnormal, which is slow.
  }

  [[nodiscard]] S* at(int64_t channel, int64_t position) const {
    return memory_.data() + channel * channel_stride_ + position * position_stride_;
  }

  [[nodiscard]] FilterStrip<S> strip(int64_t positions) const {
    const int64_t vectors = shape_.pixels ? positions : ceil_div(positions, shape_.lanes);
    const auto last_lanes =
        static_cast<int>(shape_.pixels ? shape_.lanes : positions - (vectors - 1) * shape_.lanes);
    return {vectors, shape_.pixels ? position_stride_ : shape_.lanes, shape_.taps, position_stride_,
            last_lanes};
  }

  /// These move `count` positions, which start at `first` in the tensor and at `place` in the tile.
  void load(const Sequence& from, int64_t channels, int64_t first, int64_t count,
            int64_t place) const {
    if (count > 0)
      box(from, channels, count).load(from.first + first * from.position, at(0, place));
  }
  void store(const Sequence& to, int64_t channels, int64_t first, int64_t count,
             int64_t place) const {
    if (count > 0)
      box(to, channels, count).store(at(0, place), to.first + first * to.position, /*add=*/false);
  }

  void clear(int64_t place, int64_t count) const {
    if (shape_.pixels) return std::fill(at(0, place), at(0, place + count), S{0});
    for (int64_t c = 0; c < shape_.channels; ++c) std::fill_n(at(c, place), count, S{0});
  }

 private:
  [[nodiscard]] Transfer box(const Sequence& tensor, int64_t channels, int64_t count) const {
    return Transfer()
        .along({channels, tensor.channel, channel_stride_})
        .along({count, tensor.position, position_stride_});
  }

  CausalShape shape_;
  /// An odd number of cache lines in a row spreads a column over the cache's sets.
  static int64_t pitch(int64_t elements) { return (ceil_div(elements, 16) | 1) * 16; }
  int64_t length_ = shape_.positions + FilterStrip<S>::kBatch * (shape_.pixels ? 1 : shape_.lanes);
  int64_t channel_stride_ = shape_.pixels ? 1 : pitch(length_);
  int64_t position_stride_ = shape_.pixels ? pitch(shape_.channels) : 1;
  int64_t size_ = shape_.pixels ? length_ * position_stride_ : shape_.channels * channel_stride_;
  Scratch<S> memory_{size_};
};

/// The weights and the bias of a tile's channels: for each strip a vector for each tap, and one
/// more.
template <class S>
class CausalFilters {
 public:
  explicit CausalFilters(const CausalShape& shape)
      : shape_(shape), memory_(shape.filter_elements()) {}

  /// A bias with no address is zero.
  void load(const Sequence& w, const Sequence& bias, int64_t channels) const {
    std::fill_n(memory_.data(), shape_.filter_elements(), S{0});
    load_taps(w, channels, 0, shape_.taps);
    if (bias.first.data != nullptr) load_taps(bias, channels, shape_.taps, 1);
  }

  [[nodiscard]] FilterTaps<S> forward(int64_t strip, const Activation& activation) const {
    return {at(strip, 0), shape_.lanes, at(strip, shape_.taps), activation};
  }
  [[nodiscard]] FilterTaps<S> flipped(int64_t strip) const {
    return {at(strip, shape_.taps - 1), -shape_.lanes, nullptr};
  }

  [[nodiscard]] S weight(int64_t channel, int64_t tap) const {
    return at(channel / shape_.strip_channels(), tap)[channel % shape_.strip_channels()];
  }
  [[nodiscard]] bool are_finite() const {
    return std::all_of(at(0, 0), at(shape_.strips(), 0),
                       [](S each) { return std::isfinite(each); });
  }

 private:
  [[nodiscard]] S* at(int64_t strip, int64_t tap) const {
    return memory_.data() + (strip * (shape_.taps + 1) + tap) * shape_.lanes;
  }

  void load_taps(const Sequence& from, int64_t channels, int64_t first, int64_t count) const {
    const int64_t width = shape_.strip_channels();
    const auto load = [&](int64_t strip, int64_t strips, int64_t lanes) {
      Transfer()
          .along({strips, width * from.channel, at(1, 0) - at(0, 0)})
          .along({lanes, shape_.pixels ? from.channel : 0, 1})
          .along({count, from.position, shape_.lanes})
          .load(from.first + strip * width * from.channel, at(strip, first));
    };
    if (channels >= width) load(0, channels / width, shape_.lanes);
    if (channels % width != 0) load(channels / width, 1, channels % width);
  }

  CausalShape shape_;
  Scratch<S> memory_;
};

}  // namespace faltung::cpu
