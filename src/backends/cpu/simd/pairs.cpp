#include "backends/cpu/simd/pairs.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/pairs.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace {

void pair_words(float* tile, std::int64_t words, std::int64_t partner) {
  const Full<float> d;
  const Full<std::uint32_t> u;
  for (std::int64_t i = 0; i + partner + kLanes<float> <= words; i += kLanes<float>) {
    // Padding stays in a tile from one region to the next, with its last partner.
    const auto upper = hn::And(hn::BitCast(u, read(d, tile + i)), hn::Set(u, 0xffff0000));
    const auto lower = hn::ShiftRight<16>(hn::BitCast(u, read(d, tile + i + partner)));
    write(d, hn::BitCast(d, hn::Or(upper, lower)), tile + i);
  }
}

}  // namespace
}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace faltung::cpu {

HWY_EXPORT(pair_words);

void pair_up(void* tile, std::int64_t words, std::int64_t partner) {
  HWY_DYNAMIC_DISPATCH(pair_words)(static_cast<float*>(tile), words, partner);
}

}  // namespace faltung::cpu
#endif
