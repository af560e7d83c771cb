// The frame of a direct kernel for the weight pass: it loads the tiles of x and y, sums y for the
// bias, and stores the finished gradient. The kernel supplies only the arithmetic on the tiles.
#pragma once

#include <string>
#include <vector>

#include "backends/cpu/families/bias/gradient.hpp"
#include "backends/cpu/passes/candidate.hpp"
#include "backends/cpu/passes/split_k.hpp"
#include "backends/cpu/simd/processor.hpp"
#include "backends/cpu/tiles/source.hpp"
#include "backends/cpu/tiles/weights.hpp"

namespace faltung::cpu {

struct WeightScheme : TiledProblem {
  SourceFormat x;
  SourceFormat y;
  WeightFormat sums;
  int64_t splits = 1;

  [[nodiscard]] bool has_pairs() const { return stencil.holds_pairs || y.paired_axis; }
  /// The tiles of x overlap, and may skip some of it, and those of pairs hold no plain numbers. So
  /// their sums need a pass of their own.
  [[nodiscard]] bool sums_bias() const { return problem.bias == Bias::y && !has_pairs(); }
};

/// What a kernel's arithmetic is laid out on.
struct WeightLayouts {
  explicit WeightLayouts(WeightScheme chosen);
  WeightLayouts(const WeightLayouts&) = delete;
  WeightLayouts& operator=(const WeightLayouts&) = delete;

  WeightScheme scheme;
  SourceLayout x;
  SourceLayout y;
  WeightLayout sums;
};

/// One region's tiles.
template <class T>
struct WeightTiles {
  const T* x;
  const T* y;
  T* sums;
  Lookahead* lookahead;
};

/// Arithmetic<T> is made from the layouts. Each thread calls its `add(region, tiles, tables)` with
/// an Arithmetic<T>::Tables of its own.
template <template <class> class Arithmetic>
struct WeightPass {
  template <class T>
  class Kernel {
   public:
    explicit Kernel(const WeightScheme& scheme)
        : layouts_(scheme),
          bias_(scheme.problem, scheme.stencil, scheme.grid.tile),
          sum_(scheme.grid, scheme.splits, layouts_.sums.elements() + bias_.elements()),
          arithmetic_(layouts_) {}

    [[nodiscard]] std::size_t workspace_size() const { return sum_.workspace_size<T>(); }

    void run(const Operands& operands, std::byte* workspace, const Context& context) const {
      sum_.run<T>(
          workspace, context,
          [&] { return Worker{*this, {layouts_.x, operands.x}, {layouts_.y, operands.y}}; },
          [&](const Region& tile, const T* sums) { store(tile, sums, operands); });
    }

   private:
    struct Worker {
      const Kernel& kernel;
      SourceTile x;
      SourceTile y;
      typename Arithmetic<T>::Tables tables{};
      Lookahead lookahead{};

      void add(const Region& region, const std::optional<Region>& next, T* sums) {
        const Region of_y = swap_channels(region);
        const WeightTiles<T> tiles{x.load<T>(region), y.load<T>(of_y), sums, &lookahead};
        announce_factors(x, y, next, lookahead);
        kernel.arithmetic_.add(region, tiles, tables);
        if (!kernel.sums_bias(region)) return;
        add_channel_sums(kernel.layouts_.y, tiles.y, of_y, kernel.bias_.group_stride(),
                         sums + kernel.layouts_.sums.elements());
      }
    };

    [[nodiscard]] bool sums_bias(const Region& tile) const {
      return layouts_.scheme.sums_bias() && tile.first[kSources] == 0;
    }

    void store(const Region& tile, const T* sums, const Operands& operands) const {
      const bool add = layouts_.scheme.problem.accumulate;
      layouts_.sums.transfer(tile.size).store(sums, layouts_.sums.corner(operands.w, tile), add);
      if (!sums_bias(tile)) return;
      bias_.transfer(tile.size).store(sums + layouts_.sums.elements(),
                                      bias_.corner(operands.bias, tile), add);
    }

    WeightLayouts layouts_;
    BiasLayout bias_;
    SplitSum sum_;
    Arithmetic<T> arithmetic_;
  };
};

/// What a kernel tells the frame of itself.
struct WeightKernel {
  std::string recipe;
  Nest granules;
  std::function<double(const Grid&)> cycles;  ///< Of the arithmetic on one region.
  Candidate (*candidate)(const std::string&, double, const WeightScheme&);
};

/// Tiles a scheme. If the best tiling needs a workspace, a second candidate does without.
std::vector<Candidate> weight_candidates(WeightScheme scheme, const WeightKernel& kernel);

}  // namespace faltung::cpu
