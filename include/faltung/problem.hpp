// Every kernel of the library is a partial derivative of one form, linear in each operand:
//
//   T(x, w, y) = sum of  y[n, g, k, o] * w[g, k, c, r] * x[n, g, c, o*stride + r*dilation - pad]
//
// Positions outside x read as each axis's padding mode says, or from a history. A Problem says
// which derivative is wanted, and of what shape.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "faltung/options.hpp"
#include "faltung/tensor.hpp"

namespace faltung {

enum class Pass : std::uint8_t {
  forward,  ///< F(x, w) writes y.
  data,     ///< D(y, w) writes x.
  weight,   ///< W(x, y) writes w.
  /// The gradients of activation(F(x, w) + bias), which it works out again. y is that result's
  /// gradient. It writes whichever of dx, dw, db and dhistory the problem has.
  backward,
};

/// The operand along whose channels the bias runs.
///
/// The forward and data passes read the bias, and add it to the operand that they write. The weight
/// pass writes it: the sum of that operand over batch and space.
enum class Bias : std::uint8_t { none, x, y };

/// How many values a channel has: none, one, or one in each sample.
enum class Per : std::uint8_t { none, channel, sample };

/// One spatial axis. The trailing padding follows from the two extents.
struct Axis {
  std::int64_t in = 1;   ///< Extent of x.
  std::int64_t out = 1;  ///< Extent of y.
  std::int64_t kernel = 1;
  std::int64_t stride = 1;
  std::int64_t dilation = 1;
  std::int64_t pad = 0;  ///< Positions of padding before x.
  PaddingMode padding_mode = PaddingMode::zeros;

  bool operator==(const Axis&) const = default;
};

/// Where one operand's elements lie. Strides are in elements.
struct Layout {
  /// No kernel asks for more alignment than this, in bytes.
  static constexpr int kFullAlignment = 16;

  std::int64_t outer = 0;    ///< Along n in x and y; along (g, k) in w.
  std::int64_t channel = 0;  ///< Along (g, c) in x, (g, k) in y, and c in w.
  std::array<std::int64_t, 3> spatial{};
  int alignment = kFullAlignment;  ///< Of the first element, in bytes. Any power of two.

  bool operator==(const Layout&) const = default;
};

/// All that a solver may know of a call, and the key under which its plan is kept.
struct Problem {
  Pass pass = Pass::forward;
  DType dtype = DType::f32;
  std::int64_t batch = 1;
  std::int64_t groups = 1;
  std::int64_t in_channels = 1;   ///< Extent of c: channels of x in one group.
  std::int64_t out_channels = 1;  ///< Extent of k: channels of y in one group.
  std::array<Axis, 3> axes{};     ///< Depth, height, width. 1D and 2D use the last ones.
  Layout x;
  Layout w;
  Layout y;
  Bias bias = Bias::none;
  std::int64_t bias_stride = 1;
  bool accumulate = false;  ///< Add to what is written, the weight pass's bias included.
  int bias_alignment = Layout::kFullAlignment;  ///< It matters only below the size of an element.
  /// These two are for a forward or data pass that does not accumulate. It then writes
  /// activation(products + bias + residual). The residual has the sizes of what is written.
  std::optional<Layout> residual;
  Activation activation;

  /// These three are for a sequence: the first axis in use is causal, with a pad of its span - 1.
  ///
  /// x is this many sequences end to end, at batch 1, or with zero each sample is one. A window
  /// belongs to the segment of its last tap, and finds padding before that segment's start.
  std::int64_t segments = 0;
  /// What stands in place of that padding. It has x's sizes, but a row for each sequence and `pad`
  /// positions. The data pass writes it, as it does x.
  std::optional<Layout> history;
  /// The forward pass writes each sequence's last `pad` positions here, its padding included.
  std::optional<Layout> next_history;

  /// The backward pass's results. Each has the sizes of what it is the gradient of.
  std::optional<Layout> dx, dw, db, dhistory;

  /// A forward or data pass that does not accumulate also writes the means of its rounded result,
  /// and after those the variances. They are adjacent, and f32 unless all is f64.
  Per moments = Per::none;

  /// With either of these two, prologue(scale * x + shift) takes x's place, before any padding.
  /// The operand `affine` holds the scales and then the shifts, and is laid out as the moments.
  Activation prologue;
  Per affine = Per::none;
  /// The data pass then reads the forward pass's x here, and writes the gradient of
  /// scale * x + shift. With an affine it also writes that one's gradient, `daffine`.
  std::optional<Layout> primal;

  bool operator==(const Problem&) const = default;
};

/// Checks a problem and returns its one canonical spelling, which is what solvers see: unused axes
/// come first, a stride along an extent of one is zero, and an axis's stride, dilation and padding
/// mode have their defaults where they have no effect. Throws ArgumentError.
FALTUNG_API Problem canonical(Problem problem);

/// The text form, such as "forward bf16 n=8 g=96 c=1 k=1 in=56x56 out=56x56 kernel=7x7 pad=3x3
/// x=last w=first y=last bias=y". Fields at their defaults are left out.
FALTUNG_API std::string to_string(const Problem& problem);

/// Reads the text form, in any letter case and spacing. Throws ArgumentError.
FALTUNG_API Problem parse_problem(std::string_view text);

/// The memory that a plan runs on. The pass says which of these are written.
struct Operands {
  void* x = nullptr;
  void* w = nullptr;
  void* y = nullptr;
  void* bias = nullptr;
  void* residual = nullptr;
  void* segments = nullptr;  ///< Each one's start and then x's length, as adjacent int32.
  void* history = nullptr;
  void* next_history = nullptr;
  void* dx = nullptr;
  void* dw = nullptr;
  void* db = nullptr;
  void* dhistory = nullptr;
  void* moments = nullptr;
  void* affine = nullptr;
  void* primal = nullptr;
  void* daffine = nullptr;
};

}  // namespace faltung
