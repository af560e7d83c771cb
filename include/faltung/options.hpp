#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <utility>
#include <vector>

#include "faltung/export.h"

namespace faltung {

/// The padding around one axis: a count for both ends, a (before, after) pair, or a word.
///
/// With span = dilation * (kernel - 1) + 1:
///
///   word      convolution                                   transposed
///   "valid"   none                                          none
///   "same"    out = ceil(in / stride); the smaller half     out = in * stride; half of
///             of the padding goes before                    max(span - stride, 0) is cut before
///   "causal"  span - 1 before, none after                   out = in * stride; none is cut before
struct Padding {
  enum class Rule : std::uint8_t { counts, same, causal };

  Rule rule = Rule::counts;
  std::int64_t before = 0;
  std::int64_t after = 0;

  Padding(std::integral auto both) : Padding(both, both) {}
  Padding(std::integral auto before, std::integral auto after)
      : before(static_cast<std::int64_t>(before)), after(static_cast<std::int64_t>(after)) {}
  /// In any letter case. Throws ArgumentError for an unknown word.
  FALTUNG_API Padding(std::string_view word);
  Padding(const char* word) : Padding(std::string_view(word)) {}
};

/// What the padding holds. Around `a b c d`, with three positions on either side:
enum class PaddingMode : std::uint8_t {
  zeros,      ///< 0 0 0 | a b c d | 0 0 0
  reflect,    ///< d c b | a b c d | c b a
  replicate,  ///< a a a | a b c d | d d d
  circular,   ///< b c d | a b c d | a b c
};

/// A function of each element z.
struct Activation {
  enum class Kind : std::uint8_t {
    none,
    relu,        ///< max(z, 0)
    relu6,       ///< min(max(z, 0), 6)
    leaky_relu,  ///< z if that is positive, and else slope * z
    silu,        ///< z * sigmoid(z)
    gelu,        ///< z * P(a standard normal variable is below z)
    hardswish,   ///< z * relu6(z + 3) / 6
  };

  Kind kind = Kind::none;
  double slope = 0;  ///< Of leaky_relu.

  Activation() = default;
  Activation(Kind kind, double slope = 0) : kind(kind), slope(slope) {}
  /// From the name of a kind. Throws ArgumentError for any other word.
  FALTUNG_API Activation(std::string_view name, double slope = 0.01);
  Activation(const char* name, double slope = 0.01) : Activation(std::string_view(name), slope) {}

  explicit operator bool() const { return kind != Kind::none; }
  bool operator==(const Activation&) const = default;
};

/// One value that serves every spatial axis, or one for each.
template <class T>
struct PerAxis {
  std::vector<T> values;

  PerAxis(std::convertible_to<T> auto value) : values(1, T(value)) {}
  PerAxis(std::initializer_list<T> values) : values(values) {}
  PerAxis(std::vector<T> values) : values(std::move(values)) {}
};

/// What defines a convolution beside its tensors. Its derivatives take the same options.
struct ConvOptions {
  PerAxis<std::int64_t> stride = 1;
  PerAxis<Padding> padding = 0;
  PerAxis<std::int64_t> dilation = 1;
  std::int64_t groups = 1;
  bool transposed = false;
  /// Transposed only: extra outputs at the far end, fewer than the stride or the dilation.
  PerAxis<std::int64_t> output_padding = 0;
  bool accumulate = false;  ///< Add to the outputs instead of overwriting them.
  PerAxis<PaddingMode> padding_mode = PaddingMode::zeros;  ///< Only zeros if transposed.
  /// Of the forward operation's result. The double backward refuses one, and so does `accumulate`.
  Activation activation;
  /// Of x, after its affine and before its padding. See ConvTensors.
  Activation prologue;
};

}  // namespace faltung
