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
  explicit RowWindow(const char* start) : start_(reinterpret_cast<const Word*>(start)) {}

  /// An element of f32, ready for the tensor cores. The TMA rounds only the rows that it brings.
  unsigned element(int place) {
    return kTile.route == RowRoute::rows ? word(place)
                                         : round_to_tf32(__uint_as_float(word(place)));
  }

  /// Two 16-bit elements as one word: one of this window's, and above it one of another's.
  unsigned pair(int place, RowWindow& other, int other_place) {
    if (this == &other && place % kPerWord == 0 && other_place == place + 1 && kPerWord == 2)
      return word(place);
    return __byte_perm(word(place), other.word(other_place),
                       0x5410 + place % kPerWord * 0x22 + other_place % kPerWord * 0x2200);
  }

 private:
  using Word = Select<kTile.access_bytes == 2, unsigned short, unsigned>;
  static constexpr int kPerWord = sizeof(Word) / sizeof(T);
  static constexpr int kWords = kTile.access_bytes / sizeof(Word);
  static constexpr int kAccesses = (kElements - 1) / kPerWord / kWords + 1;
  using Access = Pack<Word, kWords>;

  unsigned word(int place) {
    const int access = place / kPerWord / kWords;
    if (!is_loaded_[access]) {
      is_loaded_[access] = true;
      accesses_[access] = Access::load(start_ + access * kWords);
    }
    return accesses_[access].words[place / kPerWord % kWords];
  }

  const Word* start_;
  Access accesses_[kAccesses];
  bool is_loaded_[kAccesses] = {};
};

}  // namespace faltung::gpu::kernels
