// One block's part of a norm's tensors, and each thread's walk through it.
//
// A slice is a matrix. Each of its columns belongs to one channel, and a step leads down it.
//
//   planes    A column is a channel's planes, end to end. A pack lies in one column.
//   pixels    A row is a pixel, or a few if they do not fill whole packs. A pack spans columns.
//   samples   A row is a sample whose planes are small, and do not fill whole packs. This too is
//             walked as pixels are.
//
// A block has a few adjacent columns. Its threads are column lanes by step lanes, and whichever
// goes along memory is the faster. Several blocks may split the steps, which they then take in
// turns, so that the whole grid moves through the tensor in one direction.
#pragma once

#include "backends/gpu/device/elements.cuh"
#include "backends/gpu/families/norm/config.hpp"

namespace faltung::gpu::kernels {

/// Where a pack lies, and a bit for each of its elements that is the thread's. Unless kRagged, all
/// are or none.
template <bool kRagged, bool kCut = false>
struct Place {
  Long offset;
  unsigned mask;

  bool holds(int element) const { return !kRagged || (mask >> element & 1) != 0; }
};

/// Of a pack that reaches past the end of the tensor.
using CutPlace = Place<true, true>;

template <class T, NormWalk kWalk>
class NormTile {
 public:
  using Elements = Pack<T, kWalk.run>;

  /// For each thread.
  static constexpr int kColumns = kWalk.planes ? 1 : kWalk.run;
  static constexpr unsigned kWhole = (1U << kWalk.run) - 1;

  NormTile(const NormArguments& arguments, int block) : arguments_(arguments) {
    const int column_block = arguments.column_blocks.divmod(block);
    split = arguments.splits.divmod(block);
    slice = block;
    first_column = column_block * width();

    int rest = threadIdx.x;
    const int fast = (kWalk.planes ? arguments.step_lanes : arguments.column_lanes).divmod(rest);
    step_lane_ = kWalk.planes ? fast : rest;
    column_lane_ = kWalk.planes ? rest : fast;
  }

  int slice;
  int split;
  int first_column;

  /// The block's columns, some of which may lie past the last.
  int width() const { return arguments_.column_lanes.value * kColumns; }

  /// In shared memory each column has a slot. They are so ordered that adjacent threads use
  /// adjacent ones.
  int slot(int own_column) const {
    return own_column * arguments_.column_lanes.value + column_lane_;
  }
  /// The same with a row of slots for each step lane.
  int cell(int own_column) const { return step_lane_ * width() + slot(own_column); }
  /// Thread i looks after slot i. This is that slot's column, or -1 if there is none.
  int column_in_care() const {
    int own_column = threadIdx.x;
    const int lane = arguments_.column_lanes.divmod(own_column);
    const int column = first_column + lane * kColumns + own_column;
    return own_column < kColumns && column < arguments_.columns ? column : -1;
  }

  /// Calls `use(load(place), place)` for each of the thread's packs, from the far end if
  /// kBackwards. kInFlight loads are under way before the first use. With the very first under way,
  /// every thread of the block calls `get_ready`.
  template <int kInFlight, bool kBackwards, class Load, class Ready, class Use>
  void walk(const Load& load, const Ready& get_ready, const Use& use) const {
    const int column = first_column + column_lane_ * kColumns;
    const int all_steps = column < arguments_.columns ? arguments_.steps : 0;
    const int lanes = arguments_.step_lanes.value;
    const Long start =
        slice * arguments_.slice_elements + column * (kWalk.planes ? arguments_.positions : 1);

    int steps = all_steps;
    if constexpr (kWalk.cut) {
      while (steps > 0 && place_of(start, steps - 1).offset + kWalk.run > arguments_.elements)
        --steps;
    }

    Place<kWalk.ragged> places[kInFlight];
    decltype(load(places[0])) packs[kInFlight];
    const auto start_loads = [&](int first) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int step = first + i * lanes;
        places[i] = place_of(start, kBackwards ? steps - 1 - step : step);
        if (step >= steps) places[i].mask = 0;
        if (places[i].mask != 0) packs[i] = load(places[i]);
      }
    };
    int first = split * kInFlight * lanes + step_lane_;
    start_loads(first);
    get_ready();
#pragma unroll 1
    while (true) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (places[i].mask != 0) use(packs[i], places[i]);
      }
      first += arguments_.splits.value * kInFlight * lanes;
      if (first >= steps) break;
      start_loads(first);
    }

    // A test for the tensor's end in that loop would keep its loads apart.
#pragma unroll 1
    for (; kWalk.cut && split == 0 && step_lane_ == 0 && steps < all_steps; ++steps) {
      const auto [offset, mask] = place_of(start, steps);
      const CutPlace place{offset, mask & first_bits(arguments_.elements - offset)};
      if (place.mask != 0) use(load(place), place);
    }
  }

  template <bool kRagged, bool kCut>
  static Elements load(const void* tensor, const Place<kRagged, kCut>& place) {
    const T* const first = static_cast<const T*>(tensor) + place.offset;
    if constexpr (!kCut) return Elements::load(first);
    Sum<T> values[kWalk.run] = {};
#pragma unroll
    for (int i = 0; i < kWalk.run; ++i) {
      if (place.holds(i)) values[i] = read(first + i);
    }
    return Elements::of(values);
  }

  template <bool kRagged, bool kCut>
  static void store(void* tensor, const Place<kRagged, kCut>& place, const Sum<T>* values) {
    T* const target = static_cast<T*>(tensor) + place.offset;
    if (!kRagged || place.mask == kWhole) {
      Elements::of(values).store(target);
    } else {
#pragma unroll
      for (int i = 0; i < kWalk.run; ++i) {
        if (place.holds(i)) Pack<T, 1>::of(values + i).store(target + i);
      }
    }
  }

 private:
  static unsigned first_bits(Long count) {
    return count >= kWalk.run ? kWhole : count > 0 ? (1U << count) - 1 : 0;
  }

  Place<kWalk.ragged> place_of(Long start, int step) const {
    if constexpr (!kWalk.planes) return {start + Long{step} * arguments_.columns, kWhole};
    const int pack = arguments_.plane_steps.divmod(step);
    const Long plane = start + step * (arguments_.columns * arguments_.positions);
    if constexpr (!kWalk.ragged) return {plane + Long{pack} * kWalk.run, kWhole};

    // The first and the last pack hold elements of other planes too.
    const int lead = static_cast<int>(plane) & (kWalk.run - 1);
    const Long left = arguments_.positions + lead - Long{pack} * kWalk.run;
    return {plane - lead + Long{pack} * kWalk.run,
            first_bits(left) & kWhole << (pack == 0 ? lead : 0)};
  }

  const NormArguments& arguments_;
  int step_lane_;
  int column_lane_;
};

}  // namespace faltung::gpu::kernels
