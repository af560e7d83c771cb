// Integer arithmetic on sizes: rounding, and sums and products that report an overflow.
#pragma once

#include <cstdint>
#include <optional>

namespace faltung {

using std::int64_t;

/// The quotient rounded down, for any `a` and a positive `b`.
constexpr int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }
/// The quotient rounded up, for any `a` and a positive `b`.
constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b > 0 ? 1 : 0); }
/// The remainder in [0, b).
constexpr int64_t floor_mod(int64_t a, int64_t b) { return a - floor_div(a, b) * b; }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }
/// The largest power of two, up to `most`, that divides `size`.
constexpr int dividing_power_of_two(int64_t size, int most) {
  const int64_t bits = size | most;
  return static_cast<int>(bits & -bits);
}

/// No size, position or byte offset may pass this, which leaves kernels room to add a few of them.
inline constexpr int64_t kMaxSize = int64_t{1} << 60;

/// A size that remembers whether it, or any step that led to it, passed kMaxSize in magnitude.
class Checked {
 public:
  constexpr Checked(int64_t value) : Checked(value, true) {}

  [[nodiscard]] constexpr std::optional<int64_t> value() const {
    return valid_ ? std::optional(value_) : std::nullopt;
  }

  friend constexpr Checked operator+(Checked a, Checked b) {
    return {a.value_ + b.value_, a.valid_ && b.valid_};
  }
  friend constexpr Checked operator-(Checked a, Checked b) {
    return {a.value_ - b.value_, a.valid_ && b.valid_};
  }
  friend constexpr Checked operator*(Checked a, Checked b) {
    int64_t product = 0;
    const bool overflow = __builtin_mul_overflow(a.value_, b.value_, &product);
    return {product, a.valid_ && b.valid_ && !overflow};
  }
  friend constexpr Checked abs(Checked a) {
    return {a.value_ < 0 ? -a.value_ : a.value_, a.valid_};
  }

 private:
  constexpr Checked(int64_t value, bool valid)
      : valid_(valid && value >= -kMaxSize && value <= kMaxSize), value_(valid_ ? value : 0) {}

  bool valid_;
  int64_t value_;
};

}  // namespace faltung
