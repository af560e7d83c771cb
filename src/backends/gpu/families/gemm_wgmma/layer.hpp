// What all tilings of a problem share: its bundles, its phases, and the ways to cut it into boxes.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "backends/gpu/codegen/fusion.hpp"
#include "backends/gpu/codegen/literal.hpp"
#include "backends/gpu/codegen/program.hpp"
#include "backends/gpu/families/gemm_wgmma/config.hpp"

namespace faltung::gpu::kernels {

FALTUNG_LITERAL(Extents, samples, axes)
FALTUNG_LITERAL(LineTile, box, line_bytes, lines, amended)
FALTUNG_LITERAL(Windows, cells, part, dilation, source)

}  // namespace faltung::gpu::kernels

namespace faltung::gpu::wgmma {

/// The most columns of one instruction.
inline constexpr int kMaxColumns = 256;
/// Jobs, positions and weights are counted in 32 bits.
inline constexpr int64_t kMaxCount = 1 << 29;

template <class Item>
using Visit = std::function<void(const Item&)>;

class Layer {
 public:
  /// The problem's axes are merged already.
  explicit Layer(const Problem& merged);

  /// Empty if the family takes it. If not, nothing else here may be used.
  [[nodiscard]] std::string refusal() const;

  [[nodiscard]] bool is_reversed() const { return problem.pass == Pass::data; }
  [[nodiscard]] int element_bytes() const { return size_of(problem.dtype); }
  [[nodiscard]] bool is_grouped() const { return problem.groups > 1; }
  /// The groups in one bundle, and the bundles. A layer without groups is one bundle.
  [[nodiscard]] int64_t bundled_groups() const { return bundled_groups_; }
  [[nodiscard]] int64_t bundles() const { return ceil_div(problem.groups, bundled_groups_); }
  /// Of one group, of one bundle, and of the whole tensor.
  [[nodiscard]] int64_t group_channels(Operand operand) const {
    return operand == Operand::x ? problem.in_channels : problem.out_channels;
  }
  [[nodiscard]] int64_t channels(Operand operand) const {
    return bundled_groups_ * group_channels(operand);
  }
  [[nodiscard]] int64_t all_channels(Operand operand) const {
    return problem.groups * group_channels(operand);
  }
  /// For a kernel with so many blocks of rows in each.
  [[nodiscard]] kernels::Bundle bundle(int64_t row_blocks) const {
    return {row_blocks, static_cast<int>(channels(source)), static_cast<int>(channels(target))};
  }

  /// Without the elements of x that a long stride passes over, unless x is written.
  [[nodiscard]] double memory_bytes() const;

  /// Along an axis: from one cell to the next in the target and in the source, and their number.
  [[nodiscard]] int period(int a) const { return is_reversed() ? stride(a) : 1; }
  [[nodiscard]] int step(int a) const { return is_reversed() ? 1 : stride(a); }
  [[nodiscard]] int64_t cells(int a) const;
  /// With a part for each tap.
  [[nodiscard]] kernels::PhaseTaps taps_of(int a, int phase) const;

  [[nodiscard]] int64_t boxes(const kernels::Extents& box, int a) const {
    return ceil_div(cells(a), box.axes[a]);
  }
  [[nodiscard]] int64_t jobs(const kernels::Extents& box) const {
    return ceil_div(problem.batch, box.samples) * boxes(box, 0) * boxes(box, 1) * boxes(box, 2);
  }
  [[nodiscard]] int64_t channel_blocks(const kernels::LineTile& tile) const {
    return ceil_div(channels(source) * element_bytes(), tile.line_bytes);
  }

  /// What one line of a tile costs the L2 cache, if the bundle's channels share so many of them.
  [[nodiscard]] double cached_bytes(Operand operand, const kernels::LineTile& tile,
                                    int64_t lines) const;

  /// Calls `visit` with each box of up to so many cells, each of the parts and each width of a
  /// line that are worth an estimate. The source's `lines` are left to it.
  void for_each_windows(int most_cells, const std::vector<kernels::Extents>& parts,
                        const Recipe& wanted, const Visit<kernels::Windows>& visit) const;

  [[nodiscard]] TensorMapping mapping(Operand operand, const kernels::LineTile& tile) const;
  /// The start of a recipe, such as "box=1x8x32,part=3x3x64".
  [[nodiscard]] std::string options_of(const kernels::Windows& windows) const;

  Problem problem;
  Operand source = source_of(problem);
  Operand target = target_of(problem);

 private:
  [[nodiscard]] int stride(int a) const { return static_cast<int>(problem.axes.at(a).stride); }
  [[nodiscard]] std::string groups_refusal() const;
  [[nodiscard]] std::vector<kernels::Extents> boxes_up_to(int most_cells) const;
  [[nodiscard]] std::optional<kernels::Extents> box_of_another_size(int most_cells,
                                                                    const Recipe& wanted) const;
  [[nodiscard]] std::optional<kernels::Windows> windows_of(const kernels::Extents& box,
                                                           const kernels::Extents& part) const;
  void for_each_line(kernels::Windows windows, const Recipe& wanted,
                     const Visit<kernels::Windows>& visit) const;

  int64_t bundled_groups_;
};

}  // namespace faltung::gpu::wgmma
