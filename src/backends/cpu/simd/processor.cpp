#include "backends/cpu/simd/processor.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/processor.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/vectors-inl.h"

namespace faltung::cpu::HWY_NAMESPACE {
namespace {

bool has_bf16_dot() {
#if HWY_TARGET == HWY_AVX3
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

Processor describe_processor() {
  return {.name = hwy::TargetName(HWY_TARGET),
          .vector_bytes = HWY_TARGET == HWY_SCALAR ? 0 : 4 * kLanes<float>,
          .registers = kRegisters,
          .has_bf16_dot = has_bf16_dot()};
}

}  // namespace
}  // namespace faltung::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace faltung::cpu {

HWY_EXPORT(describe_processor);
Processor current_processor() { return HWY_DYNAMIC_DISPATCH(describe_processor)(); }

void forgo_avx512() { hwy::DisableTargets(HWY_AVX3); }

}  // namespace faltung::cpu
#endif
