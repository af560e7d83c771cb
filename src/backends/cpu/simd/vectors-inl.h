// Vectors of sums, and their loads from and stores to the four element types.
//
// Highway 1.0.3 truncates to bf16, and where it emulates f16 it loses Inf and NaN, so those
// conversions are spelled out here.

// Highway includes this file once for each target, so its guard toggles.
#if defined(FALTUNG_CPU_VECTORS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FALTUNG_CPU_VECTORS_INL
#undef FALTUNG_CPU_VECTORS_INL
#else
#define FALTUNG_CPU_VECTORS_INL
#endif

#include <hwy/highway.h>

#include <cstdint>

#include "problem/scalars.hpp"

/// For a lambda that must dissolve into its caller, so that vectors stay in registers.
#define FALTUNG_INLINE HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class T>
using Full = hn::ScalableTag<T>;
template <class D>
inline constexpr int kLanesOf = static_cast<int>(hn::MaxLanes(D()));
template <class T>
inline constexpr int kLanes = kLanesOf<Full<T>>;

inline constexpr int kRegisters = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 32 : 16;
inline constexpr bool kNativeF16 =
    HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_NEON;

template <class D>
HWY_INLINE hn::Vec<D> read(D d, const hn::TFromD<D>* from) {
  return hn::LoadU(d, from);
}

template <class D>
HWY_INLINE void write(D d, hn::Vec<D> values, hn::TFromD<D>* to) {
  hn::StoreU(values, d, to);
}

/// The bits of 16-bit numbers, one in each 32-bit lane.
template <class D>
HWY_INLINE auto read_bits(D /*d*/, const void* from) {
  const hn::Rebind<std::uint16_t, D> narrow;
  return hn::PromoteTo(hn::RebindToUnsigned<D>(),
                       hn::LoadU(narrow, static_cast<const std::uint16_t*>(from)));
}

template <class D, class Bits>
HWY_INLINE void write_bits(D /*d*/, Bits bits, void* to) {
  const hn::Rebind<std::uint16_t, D> narrow;
  hn::StoreU(hn::DemoteTo(narrow, hn::BitCast(hn::RebindToSigned<D>(), bits)), narrow,
             static_cast<std::uint16_t*>(to));
}

/// Shifts right, rounding to nearest even.
template <int kDropped, class Bits>
HWY_INLINE Bits round_off(Bits bits) {
  const hn::DFromV<Bits> u;
  const Bits odd = hn::And(hn::ShiftRight<kDropped>(bits), hn::Set(u, 1));
  const Bits below_half = hn::Set(u, (1U << (kDropped - 1)) - 1);
  return hn::ShiftRight<kDropped>(hn::Add(hn::Add(bits, below_half), odd));
}

template <class D>
HWY_INLINE hn::Vec<D> read(D d, const BFloat16* from) {
  return hn::BitCast(d, hn::ShiftLeft<16>(read_bits(d, from)));
}

template <class D>
HWY_INLINE void write(D d, hn::Vec<D> values, BFloat16* to) {
  const hn::RebindToUnsigned<D> u;
  const auto is_number = hn::RebindMask(u, hn::Eq(values, values));
  write_bits(
      d, hn::IfThenElse(is_number, round_off<16>(hn::BitCast(u, values)), hn::Set(u, 0x7fc0)), to);
}

template <class D>
HWY_INLINE hn::Vec<D> read(D d, const Float16* from) {
  if constexpr (kNativeF16) {
    const hn::Rebind<hwy::float16_t, D> narrow;
    return hn::PromoteTo(d, hn::LoadU(narrow, reinterpret_cast<const hwy::float16_t*>(from)));
  } else {
    const hn::RebindToUnsigned<D> u;
    const auto bits = read_bits(d, from);
    const auto sign = hn::ShiftLeft<16>(hn::And(bits, hn::Set(u, Float16::kSign)));
    const auto shifted = hn::ShiftLeft<13>(hn::And(bits, hn::Set(u, 0x7fff)));
    const auto magnitude = hn::Mul(hn::BitCast(d, shifted), hn::Set(d, 0x1p112F));
    const auto special = hn::IfThenElseZero(hn::Ge(magnitude, hn::Set(d, 0x1p16F)),
                                            hn::BitCast(d, hn::Set(u, 0x7f800000)));
    return hn::Or(hn::Or(magnitude, special), hn::BitCast(d, sign));
  }
}

template <class D>
HWY_INLINE void write(D d, hn::Vec<D> values, Float16* to) {
  if constexpr (kNativeF16) {
    const hn::Rebind<hwy::float16_t, D> narrow;
    hn::StoreU(hn::DemoteTo(narrow, values), narrow, reinterpret_cast<hwy::float16_t*>(to));
  } else {
    const hn::RebindToUnsigned<D> u;
    const auto magnitude = hn::Abs(values);
    const auto below = [&](float limit) HWY_ATTR {
      return hn::RebindMask(u, hn::Lt(magnitude, hn::Set(d, limit)));
    };
    // Beside one half, the last bit of a float is worth the least subnormal, so the sum rounds.
    const auto half = hn::Set(d, 0.5F);
    const auto subnormal = hn::Sub(hn::BitCast(u, hn::Add(magnitude, half)), hn::BitCast(u, half));
    const auto normal = round_off<13>(hn::Sub(hn::BitCast(u, magnitude), hn::Set(u, 112U << 23)));
    const auto special = hn::IfThenElse(hn::RebindMask(u, hn::Eq(values, values)),
                                        hn::Set(u, Float16::kInfinity), hn::Set(u, 0x7e00));
    const auto bits =
        hn::IfThenElse(below(0x1p-14F), subnormal, hn::IfThenElse(below(0x1p16F), normal, special));
    const auto sign = hn::ShiftLeft<15>(hn::ShiftRight<31>(hn::BitCast(u, values)));
    write_bits(d, hn::Or(bits, sign), to);
  }
}

/// Writes a vector, or adds it to what is there, rounding once.
template <bool kAdd, class D, class Element>
HWY_INLINE void put(D d, hn::Vec<D> values, Element* to) {
  if constexpr (kAdd) values = hn::Add(values, read(d, to));
  write(d, values, to);
}

/// Writes or adds the first `count` lanes, and touches no memory beyond them.
template <class D>
HWY_INLINE void put_lanes(D d, hn::Vec<D> values, int count, bool add, hn::TFromD<D>* to) {
  if (count >= kLanesOf<D>) {
    write(d, add ? hn::Add(values, read(d, to)) : values, to);
    return;
  }
#if HWY_TARGET != HWY_SCALAR
  if constexpr (kLanesOf<D> > 1) {
    const hn::Half<D> half;
    constexpr int kHalf = kLanesOf<D> / 2;
    put_lanes(half, hn::LowerHalf(half, values), count, add, to);
    if (count > kHalf) put_lanes(half, hn::UpperHalf(half, values), count - kHalf, add, to + kHalf);
  }
#endif
}

/// Hides how a pointer or an offset was made. Otherwise the compiler takes it apart, to share the
/// pieces among the addresses in an unrolled loop, and runs out of registers.
template <class T>
HWY_INLINE T opaque(T value) {
  asm("" : "+r"(value));
  return value;
}

/// Reads a vector into a register. Otherwise x86 compilers fold the load into each of its uses.
template <class D>
HWY_INLINE hn::Vec<D> read_once(D d, const hn::TFromD<D>* from) {
  auto values = hn::LoadU(d, from);
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  asm("" : "+v"(values.raw));
#endif
  return values;
}

}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
