// A consumer's view of a RowTile: the elements of one channel in one row that a lane's taps meet.
#pragma once

#include "backends/gpu/device/elements.cuh"
#include "backends/gpu/families/gemm_planar/config.hpp"

namespace faltung::gpu::kernels {

/// Each access is loaded when it is first asked for, and serves the later taps too. The places must
/// be constants once loops are unrolled, so that this is settled when the kernel is compiled.
template <class T, RowTile kTile, int kElements>
class RowWindow {
 public:
  RowWindow() = default;
  explicit RowWindow(const char* start) : start_(start) {}

  /// The word that holds an element, ready for the tensor cores.
  unsigned word(int place) {
    const int access = place / kPerWord / kWords;
    if (!is_loaded_[access]) {
      is_loaded_[access] = true;
      accesses_[access] = Access::load(reinterpret_cast<const unsigned*>(start_) + access * kWords);
    }
    const unsigned word = accesses_[access].words[place / kPerWord % kWords];
    // The TMA has rounded already.
    const bool rounds = sizeof(T) == 4 && kTile.route != RowRoute::tma;
    return rounds ? round_to_tf32(__uint_as_float(word)) : word;
  }

  /// Two 16-bit elements as one word: one of this window's, and above it one of another's.
  unsigned pair(int place, RowWindow& other, int other_place) {
    return __byte_perm(word(place), other.word(other_place),
                       0x5410 + place % 2 * 0x22 + other_place % 2 * 0x2200);
  }

 private:
  static constexpr int kPerWord = 4 / sizeof(T);
  static constexpr int kWords = kTile.access_bytes / 4;
  static constexpr int kAccesses = (kElements - 1) / kPerWord / kWords + 1;
  using Access = Pack<unsigned, kWords>;

  const char* start_;
  Access accesses_[kAccesses];
  bool is_loaded_[kAccesses] = {};
};

}  // namespace faltung::gpu::kernels
