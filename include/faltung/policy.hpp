#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace faltung {

/// How hard the planner looks for the fastest plan.
enum class Search : std::uint8_t {
  estimate,    ///< Trust the cost estimates and time nothing.
  measure,     ///< Time a short list, within a time budget.
  exhaustive,  ///< Time up to hundreds of candidates, with tiles that the estimate ranks low too.
  /// As `measure`, but without the wait. A stopgap serves while other threads compile, and later
  /// calls each time a few candidates, until the winner takes over.
  background,
};

/// Arithmetic shortcuts that a plan may take.
struct Math {
  bool tf32 = false;  ///< Round f32 operands to ten mantissa bits.
  /// Winograd's transform, or a vendor's of any kind. Their rounding errors cross windows.
  bool transforms = false;

  bool operator==(const Math&) const = default;
};

/// What the caller allows. The planner alone reads it.
struct Policy {
  static constexpr std::size_t kDefaultMaxWorkspace = std::size_t{4} << 30;

  Search search = Search::measure;
  /// The same bits on every run: the plan follows from the problem and the device alone.
  bool deterministic = false;
  Math math;
  std::size_t max_workspace = kDefaultMaxWorkspace;  ///< In bytes.
  bool vendor = true;                                ///< False allows only faltung's own kernels.
  /// Comma-separated patterns, such as "cuda.depthwise*,cuda.cudnn": only solvers whose name
  /// matches one may do the arithmetic. Empty allows all.
  std::string solvers;
  /// Whether a problem may go untimed and follow the result of a similar size. An exhaustive search
  /// never does.
  bool borrow = true;

  bool operator==(const Policy&) const = default;
};

}  // namespace faltung
