// Moving a box between a tensor, in either layout, and shared memory. If its columns are not
// adjacent there, it is transposed on its way through registers.
//
// Each thread has a fixed place among the others, and all take the same steps through the box. So
// the address and the bounds of an access cost a few instructions.
#pragma once

#include "backends/gpu/device/border.cuh"
#include "backends/gpu/families/depthwise_toeplitz/config.hpp"

namespace faltung::gpu::kernels {

template <class T, SmemPlanes kPlanes, bool kBordered>
class PlaneLoader {
 public:
  PlaneLoader(void* tensor, const TensorRef& ref, const ToeplitzArguments& arguments)
      : tensor_(static_cast<T*>(tensor)), ref_(ref), arguments_(arguments) {}

  /// Starts loading a box: into `planes` if it is asynchronous, and else into registers.
  void fetch(const Origin& origin, T* planes) {
    first_column_ = origin.at[2];
    for_each_unit(origin, planes, [&](const Unit& unit) {
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        if constexpr (kPlanes.async) {
          if (unit.exists)
            copy_or_clear<sizeof(GlobalPack)>(unit.place, unit.addresses[i], unit.inside[i]);
        } else {
          held_[unit.round][i] = {};
          if (unit.inside[i]) held_[unit.round][i] = GlobalPack::load(unit.addresses[i]);
        }
      }
    });
  }

  /// Completes this thread's part of the box in shared memory.
  void deposit(T* planes) const {
    if constexpr (kPlanes.async) return await_copies();
    for_each_unit({}, planes, [&](const Unit& unit) {
#pragma unroll
      for (int c = 0; c < kAcross; ++c) {
        RowPack row = row_of(held_[unit.round], c);
        if constexpr (kBordered && !kTransposed)
          row = as_border(row, first_column_ + unit.column, ref_.extent[2]);
        if (unit.exists) row.store(unit.place + c * kAcrossStride);
      }
    });
  }

  /// From shared memory to the tensor. A thread reads the places that its own deposit writes.
  void flush(const Origin& origin, T* planes) const {
    for_each_unit(origin, planes, [&](const Unit& unit) {
      RowPack rows[kAcross] = {};
#pragma unroll
      for (int c = 0; c < kAcross; ++c) {
        if (unit.exists) rows[c] = RowPack::load(unit.place + c * kAcrossStride);
      }
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        if (unit.inside[i]) pack_of(rows, i).store(unit.addresses[i]);
      }
    });
  }

 private:
  static constexpr bool kTransposed = kPlanes.is_transposed();
  static constexpr int kAcross = kPlanes.unit_across;
  static constexpr int kColumns = kPlanes.unit_columns;
  static constexpr int kAcrossStride = kPlanes.stride[kPlanes.adjacent];
  static constexpr int kRounds = kPlanes.rounds();
  static constexpr int kPacks = kTransposed ? kColumns : 1;
  using GlobalPack = Pack<T, kTransposed ? kAcross : kColumns>;
  using RowPack = Pack<T, kColumns>;

  struct Unit {
    T* place;  ///< In shared memory.
    T* addresses[kPacks];
    bool inside[kPacks];  ///< The tensor.
    bool exists = true;   ///< In the box.
    int round = 0;
    int column = 0;
  };

  /// One axis of the tensor. Within a box, offsets in bytes fit 32 bits.
  struct Axis {
    int first;  ///< Of the box.
    int size;
    Long stride;
  };

  template <class Visit>
  void for_each_unit(const Origin& origin, T* planes, const Visit& visit) const {
    constexpr unsigned kThreads = kPlanes.threads_within(kBoxAxes);
    const auto thread = static_cast<unsigned>(fresh_thread_index());
    if (thread >= kThreads) return;
    const Strides& strides = ref_.strides;
    constexpr int kAdjacent = kPlanes.adjacent;
    Axis axes[] = {{origin.sample, arguments_.batch, strides.outer},
                   {origin.channel, arguments_.channels, strides.channel},
                   {origin.at[0], ref_.extent[0], strides.spatial[0]},
                   {origin.at[1], ref_.extent[1], strides.spatial[1]},
                   {origin.at[2], ref_.extent[2], strides.spatial[2]}};
    axes[kAdjacent].stride = 1;
    Long offset = 0;
#pragma unroll
    for (const Axis& axis : axes) offset += axis.first * axis.stride;
    Unit unit{.place = planes};
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      unit.addresses[i] = tensor_ + offset;
      unit.inside[i] = true;
    }
    step_along<0>(axes, thread, unit, visit);
  }

  /// One level of the loops over the box's axes.
  template <int kLevel, class Visit>
  static void step_along(const Axis (&axes)[kBoxAxes], unsigned thread, const Unit& outer,
                         const Visit& visit) {
    constexpr int kAxis = kPlanes.axis_of_loop(kLevel);
    constexpr int kThreads = kPlanes.threads[kAxis];
    constexpr unsigned kInnerThreads = kPlanes.threads_within(kAxis);
    constexpr int kUnit = kPlanes.unit(kAxis);
    constexpr int kSteps = kPlanes.steps(kAxis);
    constexpr int kExtent = kPlanes.extent[kAxis];
    constexpr int kPitch = kPlanes.place_along(kAxis, kUnit);
    constexpr bool kHasBorder = kBordered && kAxis >= kDepthAxis && has_border(kAxis - kDepthAxis);
    constexpr int kRun = kAxis == kColumnAxis && !kTransposed ? kColumns : 1;
    const Axis& axis = axes[kAxis];
    const int own = thread / kInnerThreads % kThreads;
    const int bytes = static_cast<int>(axis.stride * sizeof(T));

#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int gone = step * kThreads * kUnit;
      const bool fits = gone + kThreads * kUnit <= kExtent || gone + own * kUnit < kExtent;
      Unit unit = outer;
      unit.place += own * kPitch + step * kThreads * kPitch;
      unit.exists &= fits;
      unit.round = unit.round * kSteps + step;
      if (kAxis == kColumnAxis) unit.column = own * kUnit + gone;
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        const int first = axis.first + own * kUnit;
        int at = first + gone + (kAxis == kColumnAxis ? i : 0);
        if constexpr (kHasBorder) at = bordered<kRun>(kAxis - kDepthAxis, at, axis.size);
        // The outer loops' bounds hide in the size, which leaves one comparison for each unit.
        unit.inside[i] = within(at, opaque(outer.inside[i] && fits ? axis.size : 0));
        if (kThreads > 1) unit.addresses[i] = advance(unit.addresses[i], own * kUnit, bytes);
        if (at != first) unit.addresses[i] = advance(unit.addresses[i], at - first, bytes);
      }
      if constexpr (kLevel + 1 < kBoxAxes) {
        step_along<kLevel + 1>(axes, thread, unit, visit);
      } else {
        visit(unit);
      }
    }
  }

  /// A word of the low halves, or of the high halves, of two others.
  static unsigned halves(unsigned first, unsigned second, bool high) {
    return __byte_perm(first, second, high ? 0x7632 : 0x5410);
  }

  static RowPack row_of(const GlobalPack (&packs)[kPacks], int c) {
    if constexpr (!kTransposed) {
      return packs[0];
    } else if constexpr (sizeof(T) == 4) {
      return {{packs[0].words[c]}};
    } else {
      return {{halves(packs[0].words[c / 2], packs[1].words[c / 2], c % 2 != 0)}};
    }
  }

  static GlobalPack pack_of(const RowPack (&rows)[kAcross], int i) {
    if constexpr (kTransposed) {
      GlobalPack pack;
#pragma unroll
      for (int c = 0; c < kAcross; c += 4 / sizeof(T)) {
        if constexpr (sizeof(T) == 4) {
          pack.words[c] = rows[c].words[0];
        } else {
          pack.words[c / 2] = static_cast<typename GlobalPack::Word>(
              halves(rows[c].words[0], rows[(c + 1) % kAcross].words[0], i != 0));
        }
      }
      return pack;
    } else {
      return rows[0];
    }
  }

  T* tensor_;
  const TensorRef& ref_;
  const ToeplitzArguments& arguments_;
  GlobalPack held_[kRounds][kPacks];
  int first_column_;  ///< Of the box that is held.
};

}  // namespace faltung::gpu::kernels
