// Moving a box of 16-bit elements between a tensor, in either layout, and a Tray in shared memory.
// It passes through registers, where it can wait while the tray is still in use, and where
// channels-last pixels are turned into rows.
#pragma once

#include "bands.hpp"
#include "elements.cuh"

namespace faltung::gpu::kernels {

template <class T, Tray kTray, int kThreads>
class Carrier {
 public:
  Carrier(void* tensor, const Side& side, const BandsArguments& arguments, T* tray)
      : tensor_(static_cast<T*>(tensor)), side_(side), arguments_(arguments), tray_(tray) {}

  /// From the tensor to the registers.
  void fetch(const Corner& corner) {
    const int thread = fresh_thread_index();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      for_each_pack(corner, Unit(thread, round), [&](int i, const T* address, bool inside) {
        held_[round][i] = {};
        if (inside) held_[round][i] = GlobalPack::load(address);
      });
    }
  }

  /// From the registers to the tray.
  void deposit() const {
    const int thread = fresh_thread_index();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const Unit unit(thread, round);
      if (!unit.exists) continue;
#pragma unroll
      for (int c = 0; c < kChannels; ++c) row_of(held_[round], c).store(place(unit, c));
    }
  }

  /// From the tray to the tensor. A thread reads the places that its own deposit writes.
  void flush(const Corner& corner) const {
    const int thread = fresh_thread_index();
#pragma unroll 4
    for (int round = 0; round < kRounds; ++round) {
      const Unit unit(thread, round);
      if (!unit.exists) continue;
      RowPack rows[kChannels];
#pragma unroll
      for (int c = 0; c < kChannels; ++c) rows[c] = RowPack::load(place(unit, c));
      for_each_pack(corner, unit, [&](int i, T* address, bool inside) {
        if (inside) pack_of(rows, i).store(address);
      });
    }
  }

 private:
  static constexpr int kChannels = kTray.unit_channels;
  static constexpr int kColumns = kTray.unit_columns;
  static constexpr int kUnits = kTray.units();
  static constexpr int kRounds = (kUnits + kThreads - 1) / kThreads;
  static constexpr int kPacks = kTray.channels_last ? kColumns : kChannels;
  using GlobalPack = Pack<T, kTray.channels_last ? kChannels : kColumns>;
  using RowPack = Pack<T, kColumns>;

  /// A unit's place in the box. Neighbouring threads follow global memory.
  struct Unit {
    bool exists;
    int channel;
    int row;
    int column;

    Unit(int thread, int round) {
      constexpr Tray tray = kTray;
      constexpr unsigned kGroups = tray.channels / kChannels;
      constexpr unsigned kAlong = tray.extent[2] / kColumns;
      constexpr unsigned kRows = tray.rows();
      const unsigned index = round * kThreads + thread;
      const unsigned position = tray.channels_last ? index / kGroups : index % (kRows * kAlong);
      exists = (round + 1) * kThreads <= kUnits || index < kUnits;
      channel = kChannels * (tray.channels_last ? index % kGroups : index / (kRows * kAlong));
      row = position / kAlong;
      column = position % kAlong * kColumns;
    }
  };

  T* place(const Unit& unit, int c) const {
    constexpr Tray tray = kTray;
    return tray_ + unit.channel / kChannels * tray.start(kChannels) + c * tray.start(1) +
           unit.row * tray.pitch + unit.column;
  }

  /// Calls `visit(i, address, inside the tensor)` for each of a unit's accesses to global memory.
  template <class Visit>
  void for_each_pack(const Corner& corner, const Unit& unit, const Visit& visit) const {
    constexpr Tray tray = kTray;
    const auto row = static_cast<unsigned>(unit.row);
    const int h = row % tray.extent[1];
    const int d = row / tray.extent[1] % tray.extent[0];
    const int n = tray.samples > 1 ? row / tray.extent[1] / tray.extent[0] : 0;
    const bool row_inside = unit.exists && corner.sample + n < arguments_.batch &&
                            within(corner.at[0] + d, side_.extent[0]) &&
                            within(corner.at[1] + h, side_.extent[1]);

    // Within a box, offsets fit 32 bits.
    const Strides& strides = side_.strides;
    const int channel_stride = tray.channels_last ? 1 : static_cast<int>(strides.channel);
    const int column_stride = tray.channels_last ? static_cast<int>(strides.spatial[2]) : 1;
    T* const first = tensor_ + strides.at(corner.sample, corner.channel, corner.at);
    const int offset = n * static_cast<int>(strides.outer) +
                       d * static_cast<int>(strides.spatial[0]) +
                       h * static_cast<int>(strides.spatial[1]);
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const int channel = unit.channel + (tray.channels_last ? 0 : i);
      const int column = unit.column + (tray.channels_last ? i : 0);
      visit(i, first + (offset + channel * channel_stride + column * column_stride),
            row_inside && corner.channel + channel < arguments_.channels &&
                within(corner.at[2] + column, side_.extent[2]));
    }
  }

  /// A word of the low halves, or of the high halves, of two others.
  static unsigned halves(unsigned first, unsigned second, bool high) {
    return __byte_perm(first, second, high ? 0x7632 : 0x5410);
  }

  static RowPack row_of(const GlobalPack (&packs)[kPacks], int c) {
    if constexpr (kTray.channels_last) {
      return {{halves(packs[0].words[c / 2], packs[1].words[c / 2], c % 2 != 0)}};
    } else {
      return packs[c];
    }
  }

  static GlobalPack pack_of(const RowPack (&rows)[kChannels], int i) {
    if constexpr (kTray.channels_last) {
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
  const Side& side_;
  const BandsArguments& arguments_;
  T* tray_;
  GlobalPack held_[kRounds][kPacks];
};

}  // namespace faltung::gpu::kernels
