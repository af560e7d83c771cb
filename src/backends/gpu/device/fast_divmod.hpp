// Taking an index apart into coordinates. Both the host and the device compile this file.
#pragma once

namespace faltung::gpu::kernels {

using Long = long long;

/// Divides numbers below 2^31 by a multiplication and a shift.
struct FastDivmod {
  int value = 1;
  unsigned magic = 1;
  int shift = 0;

  constexpr FastDivmod() = default;
  constexpr FastDivmod(Long divisor) : value(static_cast<int>(divisor)) {
    while ((1LL << shift) < divisor) ++shift;
    magic = static_cast<unsigned>((((1ULL << shift) - divisor) << 32) / divisor + 1);
  }

  [[nodiscard]] constexpr int divide(int number) const {
    const auto n = static_cast<unsigned>(number);
    const auto high = static_cast<unsigned>(static_cast<unsigned long long>(n) * magic >> 32);
    return static_cast<int>((high + n) >> shift);
  }

  /// Divides `number` in place, and returns the remainder.
  constexpr int divmod(int& number) const {
    const int quotient = divide(number);
    const int digit = number - quotient * value;
    number = quotient;
    return digit;
  }
};

/// The same for any size, at the price of a real division.
constexpr Long divmod(Long& number, Long radix) {
  const Long digit = number % radix;
  number /= radix;
  return digit;
}

}  // namespace faltung::gpu::kernels
