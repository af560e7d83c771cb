// The norm kernels, which run the phases of norm_sets.hpp on the tiles of tile.cuh. They take any
// sizes, and are bound by memory: the forward pass reads x twice, and the backward pass x and dy.
//
// If a block has whole sets, one kernel runs all three phases. Otherwise each is a kernel. The
// phase that sums goes backwards through the tensor. So it starts on what the layer before has just
// left in the L2 cache, and the last phase starts on what this one has left there.
// If a convolution has supplied the sums, it is the last phase that goes backwards.
#pragma once

#include "backends/gpu/device/activation.cuh"
#include "backends/gpu/families/norm/merge.cuh"
#include "backends/gpu/families/norm/tile.cuh"

namespace faltung::gpu::kernels {

template <class T, NormWalk kWalk>
class NormPhases {
 public:
  NormPhases(const NormPointers& pointers, const NormArguments& arguments, int block)
      : operands_(pointers.operands),
        arguments_(arguments),
        tile_(arguments, block),
        sets_(sets_of<T>(pointers, arguments)),
        column_(tile_.column_in_care()) {
    int fold = max(column_, 0);
    const int position = arguments.columns_in_plane.divmod(fold);
    channel_ = arguments.channels.divmod(fold);
    part_ = fold + position;
  }

  /// Welford's update, with each column's share of a pack as one batch.
  void sum_moments() const {
    S count = 0;
    S mean[kColumns] = {};
    S squares[kColumns] = {};
    unsigned missed = 0;  // The columns that lie past the tensor's end in the last pack.
    const auto load = [&](const auto& place) {
      return Tile::load(operands_[NormOperand::x], place);
    };
    tile_.template walk</*kInFlight=*/8, /*kBackwards=*/true>(
        load, [] {},
        [&](const Elements& x, const auto& place) {
          if (kWalk.planes && count == 0) {
#pragma unroll
            for (int i = 0; i < kRun; ++i) {
              if (place.holds(i)) mean[i % kColumns] = x[i];
            }
          }
          count += kWalk.ragged ? __popc(place.mask) : kRun / kColumns;
          if constexpr (kWalk.cut && !kWalk.planes) missed = ~place.mask;
          const S share = quick_inverse(count);
#pragma unroll
          for (int c = 0; c < kColumns; ++c) {
            S sum = -0.0F;
#pragma unroll
            for (int i = c; i < kRun; i += kColumns) {
              const S distance = place.holds(i) ? x[i] - mean[c] : 0;
              sum += distance;
              if constexpr (kWalk.planes) squares[c] += distance * distance;
            }
            mean[c] += sum * share;
            squares[c] += sum * (sum * (kWalk.planes ? -share : 1 - share));
          }
        });
    publish<Moments<S>>(
        [&](int c) { return Moments<S>{count - (missed >> c & 1), mean[c], squares[c]}; },
        [](Moments<S>&) {});
  }

  template <NormMath kMath>
  void apply() const {
    Coefficients<S> own[kColumns];
    const auto load = [&](const auto& place) { return load_inputs<kMath, false>(place); };
    const auto get_ready = [&] {
      grid_dependency_wait();
      const Coefficients<S> in_care = share_coefficients</*kBackward=*/false, false>(own);
      if (tile_.split != 0 || !leads_channel()) return;
      if (arguments_.sets.statistics == Statistics::fixed) {
        sets_.save(channel_, in_care.mean, in_care.invstd);
      } else if (sets_.has_moments_of_sets()) {
        const Long set = sets_.set_of(tile_.slice, channel_);
        sets_.finish(set, sets_.given_moments(set));
      }
    };
    tile_.template walk</*kInFlight=*/4, /*kBackwards=*/false>(
        load, get_ready, [&](const Inputs& inputs, const auto& place) {
          S y[kRun];
#pragma unroll
          for (int i = 0; i < kRun; ++i) {
            y[i] = activate<kMath.activation>(z<kMath>(inputs, i, own[i % kColumns]), slope());
          }
          Tile::store(operands_[NormOperand::y], place, y);
        });
  }

  /// It also writes the gradients that do not depend on the sums.
  template <NormMath kMath>
  void sum_products() const {
    Coefficients<S> own[kColumns];
    S invstd = 0;
    const auto get_ready = [&] {
      invstd = share_coefficients</*kBackward=*/true, false>(own).invstd;
    };
    Products<S> sums[kColumns];
    const auto load = [&](const auto& place) { return load_inputs<kMath, true>(place); };
    tile_.template walk<in_flight(kMath), true>(
        load, get_ready, [&](const Inputs& inputs, const auto& place) {
          S dz[kRun];
          S dx[kRun];
#pragma unroll
          for (int i = 0; i < kRun; ++i) {
            const Coefficients<S>& column = own[i % kColumns];
            dz[i] = gradient<kMath>(inputs, i, column);
            dx[i] = dz[i] * column.scale;
            if (!place.holds(i)) continue;
            sums[i % kColumns].gradient += dz[i];
            if constexpr (kMath.x)
              sums[i % kColumns].product += dz[i] * (inputs.x[i] - column.mean);
          }
          if constexpr (kMath.dresidual) Tile::store(operands_[NormOperand::dresidual], place, dz);
          if constexpr (kMath.dx) Tile::store(operands_[NormOperand::dx], place, dx);
        });
    if (arguments_.sets.parts == 0) return;
    publish<Products<S>>([&](int c) { return sums[c]; },
                         [&](Products<S>& total) { total.product *= invstd; });
  }

  /// If `kMath.dresidual`, that holds z's gradient already.
  template <NormMath kMath>
  void apply_gradient() const {
    Coefficients<S> own[kColumns];
    const auto get_ready = [&] {
      grid_dependency_wait();
      share_coefficients</*kBackward=*/true, /*kComplete=*/true>(own);
    };
    // Hazard: the phase that sums may still be writing it.
    if constexpr (kMath.dresidual) grid_dependency_wait();
    constexpr NormMath kRest = kMath.dresidual ? NormMath{.x = true} : kMath;
    const auto load = [&](const auto& place) {
      return load_inputs<kRest, true>(place,
                                      kMath.dresidual ? NormOperand::dresidual : NormOperand::dy);
    };
    tile_.template walk<in_flight(kRest), false>(
        load, get_ready, [&](const Inputs& inputs, const auto& place) {
          S dx[kRun];
#pragma unroll
          for (int i = 0; i < kRun; ++i) {
            const Coefficients<S>& column = own[i % kColumns];
            dx[i] = gradient<kRest>(inputs, i, column) * column.scale +
                    ((inputs.x[i] - column.mean) * column.slope + column.offset);
          }
          Tile::store(operands_[NormOperand::dx], place, dx);
        });
  }

  /// For a block that has whole sets. The thread with a set's first channel in its care merges it.
  template <class Partial>
  void merge() const {
    __syncthreads();  // The partials, and dresidual, are now visible to the whole block.
    if (leads_channel() && channel_ % static_cast<int>(arguments_.sets.group_size) == 0) {
      const int set = static_cast<int>(sets_.set_of(tile_.slice, channel_));
      sets_.finish(set, merge_partials<Partial>(sets_, arguments_.sets, set, 0, 1));
    }
    __syncthreads();
  }

 private:
  using S = Sum<T>;
  using Tile = NormTile<T, kWalk>;
  using Elements = typename Tile::Elements;

  static constexpr int kRun = kWalk.run;
  static constexpr int kColumns = Tile::kColumns;

  /// Those that the math does not name take no registers.
  struct Inputs {
    Elements x, residual, y, dy, more_dy;
  };

  /// A thread of the backward pass has up to eight loads under way.
  static constexpr int in_flight(const NormMath& math) {
    return math.residual || math.y || math.more_dy ? 2 : 4;
  }

  /// Whether this thread looks after a channel's first column.
  bool leads_channel() const { return column_ >= 0 && part_ == 0; }

  S slope() const { return static_cast<S>(arguments_.slope); }

  template <NormMath kMath, bool kBackward>
  Inputs load_inputs(const auto& place, NormOperand dy = NormOperand::dy) const {
    const auto load = [&](bool wanted, NormOperand operand) {
      return wanted ? Tile::load(operands_[operand], place) : Elements{};
    };
    return {load(kMath.x, NormOperand::x), load(kMath.residual, NormOperand::residual),
            load(kMath.y, NormOperand::y), load(kBackward, dy),
            load(kMath.more_dy, NormOperand::more_dy)};
  }

  template <NormMath kMath>
  static S z(const Inputs& inputs, int i, const Coefficients<S>& column) {
    const S normalised = (inputs.x[i] - column.mean) * column.scale + column.shift;
    return kMath.residual ? normalised + inputs.residual[i] : normalised;
  }

  template <NormMath kMath>
  S gradient(const Inputs& inputs, int i, const Coefficients<S>& column) const {
    return activation_gradient<kMath.activation>(
        kMath.y ? inputs.y[i] : z<kMath>(inputs, i, column),
        kMath.more_dy ? inputs.dy[i] + inputs.more_dy[i] : inputs.dy[i], slope());
  }

  /// Each thread works out the coefficients of the column in its care, and returns them. Through
  /// shared memory it gets those of its `own` columns.
  template <bool kBackward, bool kComplete>
  Coefficients<S> share_coefficients(Coefficients<S>* own) const {
    auto* const slots = reinterpret_cast<Coefficients<S>*>(shared_memory());
    Coefficients<S> in_care;
    if (column_ >= 0) {
      in_care = sets_.coefficients(tile_.slice, channel_, kBackward);
      if constexpr (kComplete) sets_.complete(in_care, tile_.slice, channel_);
    }
    if (threadIdx.x < tile_.width()) slots[threadIdx.x] = in_care;
    __syncthreads();
#pragma unroll
    for (int c = 0; c < kColumns; ++c) own[c] = slots[tile_.slot(c)];
    return in_care;
  }

  /// Merges `partial_of(own column)` over the step lanes, and leaves the results in the workspace.
  template <class Partial, class PartialOf, class Adjust>
  void publish(const PartialOf& partial_of, const Adjust& adjust) const {
    auto* const cells = reinterpret_cast<Partial*>(shared_memory());
    __syncthreads();  // The cells take the place of the coefficients.
#pragma unroll
    for (int c = 0; c < kColumns; ++c) cells[tile_.cell(c)] = partial_of(c);
    merge_rows(cells, arguments_.step_lanes.value, tile_.width());
    if (column_ < 0) return;
    Partial total = cells[threadIdx.x];
    adjust(total);
    const int parts = arguments_.channels.divide(arguments_.columns);
    sets_.template partial<Partial>(tile_.slice, tile_.split * parts + part_, channel_) = total;
  }

  const NormOperands& operands_;
  const NormArguments& arguments_;
  Tile tile_;
  DeviceSets<T> sets_;
  int column_;  // The one in this thread's care, or -1.
  int channel_;
  int part_;  // Which of its channel's columns it is.
};

inline int block_from_end() { return gridDim.x - 1 - blockIdx.x; }

inline int block_of_last_phase(const NormPointers& pointers) {
  const NormOperands& operands = pointers.operands;
  const bool follows_layer =
      operands[NormOperand::moments] != nullptr || operands[NormOperand::sums] != nullptr;
  return follows_layer ? block_from_end() : blockIdx.x;
}

template <class T, NormWalk kWalk>
void norm_moments(const NormPointers& pointers, const NormArguments& arguments) {
  launch_dependents();
  NormPhases<T, kWalk>(pointers, arguments, block_from_end()).sum_moments();
}

template <class T, NormWalk kWalk, NormMath kMath>
void norm_apply(const NormPointers& pointers, const NormArguments& arguments) {
  const NormPhases<T, kWalk> phases(pointers, arguments, block_of_last_phase(pointers));
  phases.template apply<kMath>();
}

template <class T, NormWalk kWalk, NormMath kMath>
void norm_forward(const NormPointers& pointers, const NormArguments& arguments) {
  const NormPhases<T, kWalk> phases(pointers, arguments, block_from_end());
  phases.sum_moments();
  phases.template merge<Moments<Sum<T>>>();
  phases.template apply<kMath>();
}

template <class T, NormWalk kWalk, NormMath kMath>
void norm_products(const NormPointers& pointers, const NormArguments& arguments) {
  launch_dependents();
  NormPhases<T, kWalk>(pointers, arguments, block_from_end()).template sum_products<kMath>();
}

template <class T, NormWalk kWalk, NormMath kMath>
void norm_gradient(const NormPointers& pointers, const NormArguments& arguments) {
  const NormPhases<T, kWalk> phases(pointers, arguments, block_of_last_phase(pointers));
  phases.template apply_gradient<kMath>();
}

template <class T, NormWalk kWalk, NormMath kMath>
void norm_backward(const NormPointers& pointers, const NormArguments& arguments) {
  const NormPhases<T, kWalk> phases(pointers, arguments, block_from_end());
  phases.template sum_products<kMath>();
  phases.template merge<Products<Sum<T>>>();
  phases.template apply_gradient<kMath>();
}

}  // namespace faltung::gpu::kernels
