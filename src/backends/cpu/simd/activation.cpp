#include "backends/cpu/simd/activation.hpp"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/activation.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/activation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace faltung::cpu::HWY_NAMESPACE {
namespace {

template <class T>
HWY_INLINE void activate_row(const Activation activation, T* sums, Block::Loop column) {
  const Full<T> d;
  const auto activated = [&](const T* from) FALTUNG_INLINE {
    return Activations<Full<T>>::activate(activation, read(d, from));
  };
  if (column.to == 1 && column.size >= kLanes<T>) {
    // The last vector may overlap the one before it, so it is read first.
    T* const end = sums + column.size - kLanes<T>;
    const auto last = activated(end);
    for (T* at = sums; at < end; at += kLanes<T>) write(d, activated(at), at);
    return write(d, last, end);
  }
  for (int64_t j = 0; j < column.size; j += kLanes<T>) {
    const int64_t count = std::min<int64_t>(kLanes<T>, column.size - j);
    T lanes[kLanes<T>]{};
    for (int64_t i = 0; i < count; ++i) lanes[i] = sums[(j + i) * column.to];
    write(d, activated(lanes), lanes);
    for (int64_t i = 0; i < count; ++i) sums[(j + i) * column.to] = lanes[i];
  }
}

template <class T>
void activate_block(const Activation& activation, void* first, const Block& block) {
  T* const sums = static_cast<T*>(first);
  for (int64_t p = 0; p < block.plane.size; ++p) {
    for (int64_t i = 0; i < block.row.size; ++i) {
      activate_row(activation, sums + p * block.plane.to + i * block.row.to, block.column);
    }
  }
}

Activate target_activation(DType dtype) {
  return dtype == DType::f64 ? activate_block<double> : activate_block<float>;
}

}  // namespace
}  // namespace faltung::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace faltung::cpu {

HWY_EXPORT(target_activation);
Activate activation_for(DType dtype) { return HWY_DYNAMIC_DISPATCH(target_activation)(dtype); }

}  // namespace faltung::cpu
#endif
