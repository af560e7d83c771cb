// Moving a box of 16-bit elements between a tensor, in either layout, and shared memory. It passes
// through registers, where it can wait while shared memory is still in use, and where channels-last
// pixels are transposed into rows.
#pragma once

#include "backends/gpu/device/border.cuh"
#include "backends/gpu/families/depthwise_toeplitz/config.hpp"

namespace faltung::gpu::kernels {

template <class T, SmemPlanes kPlanes, int kThreads, bool kBordered>
class PlaneLoader {
 public:
  PlaneLoader(void* tensor, const TensorRef& ref, const ToeplitzArguments& arguments, T* planes)
      : tensor_(static_cast<T*>(tensor)), ref_(ref), arguments_(arguments), planes_(planes) {}

  /// From the tensor to the registers.
  void fetch(const Origin& origin) {
    first_column_ = origin.at[2];
    const int thread = fresh_thread_index();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      for_each_pack(origin, Unit(thread, round), [&](int i, const T* address, bool inside) {
        held_[round][i] = {};
        if (inside) held_[round][i] = GlobalPack::load(address);
      });
    }
  }

  /// From the registers to shared memory.
  void deposit() const {
    const int thread = fresh_thread_index();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const Unit unit(thread, round);
      if (!unit.exists) continue;
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        RowPack row = row_of(held_[round], c);
        if constexpr (kBordered && !kPlanes.channels_last)
          row = as_border(row, first_column_ + unit.column, ref_.extent[2]);
        row.store(place(unit, c));
      }
    }
  }

  /// From shared memory to the tensor. A thread reads the places that its own deposit writes.
  void flush(const Origin& origin) const {
    const int thread = fresh_thread_index();
#pragma unroll 4
    for (int round = 0; round < kRounds; ++round) {
      const Unit unit(thread, round);
      if (!unit.exists) continue;
      RowPack rows[kChannels];
#pragma unroll
      for (int c = 0; c < kChannels; ++c) rows[c] = RowPack::load(place(unit, c));
      for_each_pack(origin, unit, [&](int i, T* address, bool inside) {
        if (inside) pack_of(rows, i).store(address);
      });
    }
  }

 private:
  static constexpr int kChannels = kPlanes.unit_channels;
  static constexpr int kColumns = kPlanes.unit_columns;
  static constexpr int kUnits = kPlanes.units();
  static constexpr int kRounds = (kUnits + kThreads - 1) / kThreads;
  static constexpr int kPacks = kPlanes.channels_last ? kColumns : kChannels;
  using GlobalPack = Pack<T, kPlanes.channels_last ? kChannels : kColumns>;
  using RowPack = Pack<T, kColumns>;

  /// A unit's place in the box. Neighbouring threads follow global memory.
  struct Unit {
    bool exists;
    int channel;
    int row;
    int column;

    Unit(int thread, int round) {
      constexpr SmemPlanes planes = kPlanes;
      constexpr unsigned kGroups = planes.channels / kChannels;
      constexpr unsigned kAlong = planes.extent[2] / kColumns;
      constexpr unsigned kRows = planes.rows();
      const unsigned index = round * kThreads + thread;
      const unsigned position = planes.channels_last ? index / kGroups : index % (kRows * kAlong);
      exists = (round + 1) * kThreads <= kUnits || index < kUnits;
      channel = kChannels * (planes.channels_last ? index % kGroups : index / (kRows * kAlong));
      row = position / kAlong;
      column = position % kAlong * kColumns;
    }
  };

  T* place(const Unit& unit, int c) const {
    constexpr SmemPlanes planes = kPlanes;
    return planes_ + unit.channel / kChannels * planes.start(kChannels) + c * planes.start(1) +
           unit.row * planes.pitch + unit.column;
  }

  /// Both positions count from the origin.
  template <int kRun = 1>
  int read_for(const Origin& origin, int a, int at) const {
    if (!kBordered || !has_border(a)) return at;
    return bordered<kRun>(a, origin.at[a] + at, ref_.extent[a]) - origin.at[a];
  }

  /// Calls `visit(i, address, inside the tensor)` for each of a unit's accesses to global memory.
  template <class Visit>
  void for_each_pack(const Origin& origin, const Unit& unit, const Visit& visit) const {
    constexpr SmemPlanes planes = kPlanes;
    const auto row = static_cast<unsigned>(unit.row);
    const int h = read_for(origin, 1, row % planes.extent[1]);
    const int d = read_for(origin, 0, row / planes.extent[1] % planes.extent[0]);
    const int n = planes.samples > 1 ? row / planes.extent[1] / planes.extent[0] : 0;
    const bool row_inside = unit.exists && origin.sample + n < arguments_.batch &&
                            within(origin.at[0] + d, ref_.extent[0]) &&
                            within(origin.at[1] + h, ref_.extent[1]);

    // Within a box, offsets fit 32 bits.
    const Strides& strides = ref_.strides;
    const int channel_stride = planes.channels_last ? 1 : static_cast<int>(strides.channel);
    const int column_stride = planes.channels_last ? static_cast<int>(strides.spatial[2]) : 1;
    T* const first = tensor_ + strides.at(origin.sample, origin.channel, origin.at);
    const int offset = n * static_cast<int>(strides.outer) +
                       d * static_cast<int>(strides.spatial[0]) +
                       h * static_cast<int>(strides.spatial[1]);
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const int channel = unit.channel + (planes.channels_last ? 0 : i);
      const int column = read_for<planes.channels_last ? 1 : kColumns>(
          origin, 2, unit.column + (planes.channels_last ? i : 0));
      visit(i, first + (offset + channel * channel_stride + column * column_stride),
            row_inside && origin.channel + channel < arguments_.channels &&
                within(origin.at[2] + column, ref_.extent[2]));
    }
  }

  /// A word of the low halves, or of the high halves, of two others.
  static unsigned halves(unsigned first, unsigned second, bool high) {
    return __byte_perm(first, second, high ? 0x7632 : 0x5410);
  }

  static RowPack row_of(const GlobalPack (&packs)[kPacks], int c) {
    if constexpr (kPlanes.channels_last) {
      return {{halves(packs[0].words[c / 2], packs[1].words[c / 2], c % 2 != 0)}};
    } else {
      return packs[c];
    }
  }

  static GlobalPack pack_of(const RowPack (&rows)[kChannels], int i) {
    if constexpr (kPlanes.channels_last) {
      GlobalPack pack;
#pragma unroll
      for (int c = 0; c < kChannels; c += 2) {
        pack.words[c / 2] = static_cast<typename GlobalPack::Word>(
            halves(rows[c].words[0], rows[(c + 1) % kChannels].words[0], i != 0));
      }
      return pack;
    } else {
      return rows[i];
    }
  }

  T* tensor_;
  const TensorRef& ref_;
  const ToeplitzArguments& arguments_;
  T* planes_;
  GlobalPack held_[kRounds][kPacks];
  int first_column_;  ///< Of the box that is held.
};

}  // namespace faltung::gpu::kernels
