// Copies, converts and transposes blocks. Bound by the memory that the tensor is in.
//
// A ragged edge is served by one more vector that overlaps the last whole one, so nothing outside
// the block is touched. That would add twice, so an adding move finishes with scalars.
#include "backends/cpu/simd/move.hpp"

#include <algorithm>
#include <type_traits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/move.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace {

enum class Direction : std::uint8_t { load, store, add };

/// Points to a bf16 that is read together with another.
struct PairPointer {
  const BFloat16* first;
  int64_t partner;

  PairPointer operator+(int64_t offset) const { return {first + offset, partner}; }
};

using HWY_NAMESPACE::read;

template <class D>
HWY_INLINE hn::Vec<D> read(D d, PairPointer from) {
  return hn::Or(hn::BitCast(d, read_bits(d, from.first)), read(d, from.first + from.partner));
}

/// From is a plain pointer or a PairPointer. To is the type of the elements that are written.
template <class From, class To, Direction kDirection>
class Mover {
 public:
  static void move(From from, void* to, const Block& block) {
    const Planes planes{from, static_cast<To*>(to), block};
    if (!move_vectors(Full<T>(), planes)) each_plane<move_scalars>(planes);
  }

 private:
  using T = Accumulator<To>;
  using Loop = Block::Loop;

  static constexpr bool kAdd = kDirection == Direction::add;
  /// Lanes in 128 bits, within which shuffles are cheap.
  static constexpr int kQuad = 16 / sizeof(T);

  struct Planes {
    From from;
    To* to;
    const Block& block;
  };

  template <auto kMovePlane>
  static HWY_NOINLINE bool each_plane(const Planes& planes) {
    const auto [plane, row, column] = planes.block;
    for (int64_t p = 0; p < plane.size; ++p) {
      kMovePlane(planes.from + p * plane.from, planes.to + p * plane.to, row, column);
    }
    return true;
  }

  /// Uses the widest vectors that fit. False if none does.
  template <class D>
  static bool move_vectors([[maybe_unused]] D d, [[maybe_unused]] const Planes& planes) {
#if HWY_TARGET != HWY_SCALAR
    const Loop& row = planes.block.row;
    const Loop& column = planes.block.column;
    if (column.to != 1) return false;

    if (column.size >= kLanesOf<D>) {
      if (column.from == 1) return each_plane<copy_rows<D>>(planes);
      if (row.from == 1 && row.size >= kQuad) return each_plane<transpose<D>>(planes);
      if constexpr (kDirection == Direction::load) {
        if (row.from == 1 && row.size == 3 && column.from == 3) {
          return each_plane<split_triples<D>>(planes);
        }
        if (column.from == 2 && column.size > kLanesOf<D>) return each_plane<copy_even<D>>(planes);
      }
    }
    if constexpr (kDirection == Direction::store) {
      if (row.from == 1 && row.size >= kLanesOf<D> && row.to == column.size) {
        if (column.size == 2) return each_plane<interleave<D, 2>>(planes);
        if (column.size == 3) return each_plane<interleave<D, 3>>(planes);
      }
    }
    if constexpr (kLanesOf<D> > kQuad) return move_vectors(hn::Half<D>(), planes);
#endif
    return false;
  }

  static HWY_INLINE void move_scalars(From from, To* to, Loop row, Loop column) {
    const hn::CappedTag<T, 1> one;
    for (int64_t i = 0; i < row.size; ++i) {
      for (int64_t j = 0; j < column.size; ++j) {
        put<kAdd>(one, read(one, from + i * row.from + j * column.from),
                  to + i * row.to + j * column.to);
      }
    }
  }

#if HWY_TARGET != HWY_SCALAR
  /// Moves the columns from `first` on, which the vectors of an adding move have left.
  static void finish_columns(From from, To* to, Loop row, Loop column, int64_t first) {
    column.size -= first;
    if (column.size > 0) move_scalars(from + first * column.from, to + first, row, column);
  }

  template <class D>
  static HWY_INLINE void copy_rows(From from, To* to, Loop row, Loop column) {
    const D d;
    const int64_t last =
        (kAdd ? column.size / kLanesOf<D> * kLanesOf<D> : column.size) - kLanesOf<D>;
    for (int64_t i = 0; i < row.size; ++i) {
      From source = from + i * row.from;
      To* target = to + i * row.to;
      HWY_UNROLL(2)
      for (int64_t j = 0; j < last; j += kLanesOf<D>) put<kAdd>(d, read(d, source + j), target + j);
      put<kAdd>(d, read(d, source + last), target + last);
    }
    if constexpr (kAdd) finish_columns(from, to, row, column, last + kLanesOf<D>);
  }

  /// Takes every other element. The last vector is read one element early, to stay in the row.
  template <class D>
  static HWY_INLINE void copy_even(From from, To* to, Loop row, Loop column) {
    const D d;
    const int64_t last = column.size - kLanesOf<D>;
    for (int64_t i = 0; i < row.size; ++i) {
      From source = from + i * row.from;
      To* target = to + i * row.to;
      for (int64_t j = 0; j < last; j += kLanesOf<D>) {
        From pair = source + 2 * j;
        write(d, hn::ConcatEven(d, read(d, pair + kLanesOf<D>), read(d, pair)), target + j);
      }
      From pair = source + (2 * last - 1);
      write(d, hn::ConcatOdd(d, read(d, pair + kLanesOf<D>), read(d, pair)), target + last);
    }
  }

  /// A vector whose quads come from lines that are kQuad apart.
  template <class D>
  static HWY_INLINE hn::Vec<D> read_quads(D d, From from, int64_t stride) {
    if constexpr (kLanesOf<D> == kQuad) {
      return read(d, from);
    } else {
      const hn::Half<D> half;
      return hn::Combine(d, read_quads(half, from + kLanesOf<D> / 2 * stride, stride),
                         read_quads(half, from, stride));
    }
  }

  /// Turns one quad from each of a vector's worth of lines into kQuad vectors.
  template <class D>
  static HWY_INLINE void transpose_quads(From from, int64_t stride, To* to, int64_t pitch) {
    const D d;
    const auto v0 = read_quads(d, from, stride);
    const auto v1 = read_quads(d, from + stride, stride);
    if constexpr (kQuad == 2) {
      put<kAdd>(d, hn::InterleaveLower(d, v0, v1), to);
      put<kAdd>(d, hn::InterleaveUpper(d, v0, v1), to + pitch);
    } else {
      const auto v2 = read_quads(d, from + 2 * stride, stride);
      const auto v3 = read_quads(d, from + 3 * stride, stride);
      const auto low_even = hn::InterleaveLower(d, v0, v2);
      const auto low_odd = hn::InterleaveLower(d, v1, v3);
      const auto high_even = hn::InterleaveUpper(d, v0, v2);
      const auto high_odd = hn::InterleaveUpper(d, v1, v3);
      put<kAdd>(d, hn::InterleaveLower(d, low_even, low_odd), to);
      put<kAdd>(d, hn::InterleaveUpper(d, low_even, low_odd), to + pitch);
      put<kAdd>(d, hn::InterleaveLower(d, high_even, high_odd), to + 2 * pitch);
      put<kAdd>(d, hn::InterleaveUpper(d, high_even, high_odd), to + 3 * pitch);
    }
  }

  /// The inner loop follows the tensor, so that its memory is walked in a few long streams.
  template <class D>
  static HWY_INLINE void transpose(From from, To* to, Loop row, Loop column) {
    const int64_t rows = kAdd ? row.size / kQuad * kQuad : row.size;
    const int64_t columns = kAdd ? column.size / kLanesOf<D> * kLanesOf<D> : column.size;
    const auto turn = [&](int64_t i, int64_t j) HWY_ATTR {
      i = std::min(i, rows - kQuad);
      j = std::min(j, columns - kLanesOf<D>);
      transpose_quads<D>(from + i + j * column.from, column.from, to + i * row.to + j, row.to);
    };
    if constexpr (kDirection == Direction::load) {
      for (int64_t j = 0; j < columns; j += kLanesOf<D>) {
        for (int64_t i = 0; i < rows; i += kQuad) turn(i, j);
      }
    } else {
      // As many rows at once as use up a cache line of the tile.
      constexpr int64_t kLine = 4 * kQuad;
      for (int64_t first = 0; first < rows; first += kLine) {
        const int64_t end = std::min(first + kLine, rows);
        for (int64_t j = 0; j < columns; j += kLanesOf<D>) {
          for (int64_t i = first; i < end; i += kQuad) turn(i, j);
        }
      }
    }
    if constexpr (kAdd) {
      finish_columns(from, to, {rows, row.from, row.to}, column, columns);
      if (rows == row.size) return;
      move_scalars(from + rows, to + rows * row.to, {row.size - rows, row.from, row.to}, column);
    }
  }

  /// Transposes into rows of two or three: the phases of a stride, or the colours of a pixel.
  template <class D, int kWays>
  static HWY_INLINE void interleave(From from, To* to, Loop row, Loop column) {
    const D d;
    for (int64_t next = 0; next < row.size; next += kLanesOf<D>) {
      const int64_t i = std::min(next, row.size - kLanesOf<D>);
      const auto first = read(d, from + i);
      const auto second = read(d, from + i + column.from);
      HWY_ALIGN T mixed[kWays * kLanesOf<D>];
      if constexpr (kWays == 2) {
        hn::StoreInterleaved2(first, second, d, mixed);
      } else {
        hn::StoreInterleaved3(first, second, read(d, from + i + 2 * column.from), d, mixed);
      }
      for (int j = 0; j < kWays * kLanesOf<D>; j += kLanesOf<D>) {
        write(d, read(d, mixed + j), to + kWays * i + j);
      }
    }
  }

  template <class D>
  static HWY_INLINE void split_triples(From from, To* to, Loop row, Loop column) {
    const D d;
    for (int64_t next = 0; next < column.size; next += kLanesOf<D>) {
      const int64_t j = std::min(next, column.size - kLanesOf<D>);
      HWY_ALIGN T mixed[3 * kLanesOf<D>];
      for (int i = 0; i < 3 * kLanesOf<D>; i += kLanesOf<D>) {
        write(d, read(d, from + 3 * j + i), mixed + i);
      }
      hn::Vec<D> first;
      hn::Vec<D> second;
      hn::Vec<D> third;
      hn::LoadInterleaved3(d, mixed, first, second, third);
      write(d, first, to + j);
      write(d, second, to + j + row.to);
      write(d, third, to + j + 2 * row.to);
    }
  }
#endif
};

template <class From, class To, Direction kDirection>
void move(const void* from, void* to, const Block& block) {
  Mover<const From*, To, kDirection>::move(static_cast<const From*>(from), to, block);
}

template <class Element>
Moves moves_of(Element /*type*/) {
  using T = Accumulator<Element>;
  return {.load = move<Element, T, Direction::load>,
          .store = move<T, Element, Direction::store>,
          .add = move<T, Element, Direction::add>};
}

#if HWY_TARGET == HWY_AVX3
void load_pairs(const void* from, int64_t partner, void* to, const Block& block) {
  const PairPointer pairs{static_cast<const BFloat16*>(from), partner};
  Mover<PairPointer, float, Direction::load>::move(pairs, to, block);
}
PairingLoad target_pairing_load() { return load_pairs; }
#else
PairingLoad target_pairing_load() { return nullptr; }
#endif

Moves target_moves(DType dtype) {
  return visit_dtype(dtype, [](auto type) { return moves_of(type); });
}

}  // namespace
}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace faltung::cpu {

HWY_EXPORT(target_moves);
Moves moves_for(DType dtype) { return HWY_DYNAMIC_DISPATCH(target_moves)(dtype); }

HWY_EXPORT(target_pairing_load);
PairingLoad pairing_load() { return HWY_DYNAMIC_DISPATCH(target_pairing_load)(); }

}  // namespace faltung::cpu
#endif
