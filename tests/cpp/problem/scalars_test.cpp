// The 16-bit types, on every bit pattern. The reference and the tests of each target rest on them.
#include "problem/scalars.hpp"

#include <gtest/gtest.h>

namespace faltung::testing {
namespace {

template <class T>
class Rounding : public ::testing::Test {
 protected:
  static double value_of(unsigned bits) {
    T number;
    number.bits = static_cast<std::uint16_t>(bits);
    return static_cast<double>(number);
  }
};
using SixteenBitTypes = ::testing::Types<BFloat16, Float16>;
TYPED_TEST_SUITE(Rounding, SixteenBitTypes);

TYPED_TEST(Rounding, GoesToTheNearestAndAtATieToTheEven) {
  using T = TypeParam;
  for (unsigned bits = 0; bits < T::kInfinity; ++bits) {
    const double low = this->value_of(bits);
    // Past the largest number, infinity stands where the next one would.
    const double high =
        bits + 1 < T::kInfinity ? this->value_of(bits + 1) : 2 * low - this->value_of(bits - 1);
    const double tie = (low + high) / 2;
    for (const unsigned sign : {0U, T::kSign}) {
      const auto rounded = [&](double value) { return T(sign == 0 ? value : -value).bits ^ sign; };
      ASSERT_EQ(rounded(low), bits);
      ASSERT_EQ(rounded(std::nextafter(tie, low)), bits);
      ASSERT_EQ(rounded(tie), bits + bits % 2);
      ASSERT_EQ(rounded(std::nextafter(tie, high)), bits + 1);
    }
  }
}

TYPED_TEST(Rounding, KeepsInfinityAndNan) {
  using T = TypeParam;
  EXPECT_EQ(static_cast<double>(T(INFINITY)), INFINITY);
  EXPECT_EQ(static_cast<double>(T(-1e300)), -INFINITY);
  EXPECT_EQ(T(-1e-300).bits, T::kSign);
  // Of this NaN's mantissa only the last bit is set, so cutting it short would give infinity.
  EXPECT_TRUE(std::isnan(static_cast<double>(T(std::bit_cast<double>(0x7ff0000000000001)))));
  for (unsigned bits = T::kInfinity + 1; bits < T::kSign; ++bits) {
    ASSERT_TRUE(std::isnan(this->value_of(bits)));
  }
}

TEST(Scalars, HaveTheStandardEncodings) {
  EXPECT_EQ(Float16(1).bits, 0x3c00);
  EXPECT_EQ(Float16(-65504).bits, 0xfbff);
  EXPECT_EQ(Float16(0x1p-24).bits, 0x0001);
  EXPECT_EQ(BFloat16(1).bits, 0x3f80);
  EXPECT_EQ(BFloat16(3.140625).bits, 0x4049);
  EXPECT_EQ(BFloat16(0x1p-133).bits, 0x0001);
}

}  // namespace
}  // namespace faltung::testing
