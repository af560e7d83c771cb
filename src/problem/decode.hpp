// One step of decoding: a causal depthwise filter on a few new positions of each sample, whose
// earlier ones lie in a state that the step then brings up to date. GPU kernels compile this file
// too, so it includes no standard header.
#pragma once

namespace faltung {

/// Null for a tensor that the step lacks.
struct DecodePointers {
  void* x;
  void* w;
  void* bias;
  void* state;
  /// How many positions each sample has had. The state is then a ring, in which position p lies at
  /// p modulo its length. Otherwise it is shifted, and ends with the latest.
  void* counts;
  /// Each sample's row of the state. One that is not a row marks padding, whose y is zero.
  void* rows;
  void* y;
};

struct Decode {
  struct Strides {
    long long outer, channel, position;
  };

  long long batch, channels, length, taps;
  long long state_rows, state_length;  ///< The length is at least `taps` - 1.
  Strides x, w, state, y;
  long long bias_stride;
  bool silu;

  /// The state's row for a sample, or a negative number.
  [[nodiscard]] constexpr long long row_of(const DecodePointers& pointers, long long sample) const {
    if (pointers.rows == nullptr) return sample;
    const long long row = static_cast<const int*>(pointers.rows)[sample];
    return row < state_rows ? row : -1;
  }

  /// The place in the state of the oldest position that it holds.
  [[nodiscard]] constexpr long long oldest(const DecodePointers& pointers, long long sample) const {
    if (pointers.counts == nullptr || state_length == 0) return 0;
    const long long place = static_cast<const int*>(pointers.counts)[sample] % state_length;
    return place < 0 ? place + state_length : place;
  }
};

}  // namespace faltung
