// The four element types on the host, and exact conversions between them.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "faltung/tensor.hpp"

namespace faltung {

/// A 16-bit IEEE-style number: a sign, an exponent, and `kMantissa` stored mantissa bits.
template <int kMantissa>
struct Narrow {
  static constexpr int kBias = (1 << (14 - kMantissa)) - 1;
  static constexpr unsigned kSign = 0x8000;
  static constexpr unsigned kInfinity = (0x7fffU >> kMantissa) << kMantissa;

  std::uint16_t bits = 0;

  Narrow() = default;

  /// Rounds once, to nearest even. Inf and NaN are kept.
  explicit Narrow(double value) {
    const unsigned sign = std::signbit(value) ? kSign : 0;
    bits = static_cast<std::uint16_t>(sign | round_magnitude(std::abs(value)));
  }

  explicit operator double() const { return static_cast<float>(*this); }

  explicit operator float() const {
    const std::uint32_t sign = (bits & kSign) << 16;
    const std::uint32_t shifted = (bits & ~kSign) << (23 - kMantissa);
    if ((bits & kInfinity) == kInfinity) return std::bit_cast<float>(sign | 0x7f800000 | shifted);
    constexpr auto kRebias = std::bit_cast<float>(std::uint32_t{254 - kBias} << 23);
    return std::bit_cast<float>(sign | shifted) * kRebias;
  }

 private:
  static unsigned round_magnitude(double magnitude) {
    if (std::isnan(magnitude)) return kInfinity | 1U << (kMantissa - 1);
    const auto wide = std::bit_cast<std::uint64_t>(magnitude);
    const int exponent = static_cast<int>(wide >> 52) - 1023;
    if (exponent > kBias) return kInfinity;
    if (exponent < -kBias - kMantissa) return 0;

    // Subnormals drop more bits. A carry out of the mantissa lands in the exponent, as it should.
    const int floor_exponent = exponent < 1 - kBias ? 1 - kBias : exponent;
    const int dropped = 52 - kMantissa + floor_exponent - exponent;
    const std::uint64_t one = 1;
    const std::uint64_t significand = (wide & ((one << 52) - 1)) | one << 52;
    const std::uint64_t to_even = (one << (dropped - 1)) - 1 + (significand >> dropped & 1);
    return static_cast<unsigned>((floor_exponent + kBias - 1) << kMantissa) +
           static_cast<unsigned>((significand + to_even) >> dropped);
  }
};

using BFloat16 = Narrow<7>;
using Float16 = Narrow<10>;

/// The type in which sums of T are kept.
template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

/// Calls `visitor(T{})` with the floating-point type that `dtype` names.
template <class Visitor>
decltype(auto) visit_dtype(DType dtype, Visitor&& visitor) {
  switch (dtype) {
    case DType::f64: return visitor(double{});
    case DType::bf16: return visitor(BFloat16{});
    case DType::f16: return visitor(Float16{});
    default: return visitor(float{});
  }
}

/// The same for a dtype that may also be that of offsets.
template <class Visitor>
decltype(auto) visit_any_dtype(DType dtype, Visitor&& visitor) {
  return dtype == DType::i32 ? visitor(std::int32_t{}) : visit_dtype(dtype, visitor);
}

}  // namespace faltung
