// What hipRTC gives a kernel, for the host's compiler and the runner. A kernel that uses anything
// more does not compile.
#pragma once

#include "runner.h"

// NOLINTBEGIN(*-reserved-identifier, readability-identifier-naming)
#define __HIP__
#define __global__
#define __shared__
#define __launch_bounds__(...)

struct HostIndex {
  unsigned x;
};
#define threadIdx (HostIndex{runner_thread()})
#define blockIdx (HostIndex{runner_block()})
#define blockDim (HostIndex{runner_threads()})
#define gridDim (HostIndex{runner_blocks()})

inline void __syncthreads() { runner_barrier(0); }
inline int __syncthreads_or(int vote) { return runner_barrier(vote); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(static_cast<int>(bits)); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __expf(float value) { return __builtin_expf(value); }
// NOLINTEND(*-reserved-identifier, readability-identifier-naming)

inline double exp(double value) { return __builtin_exp(value); }
inline float erff(float value) { return __builtin_erff(value); }
inline double erfc(double value) { return __builtin_erfc(value); }
inline float sqrt(float value) { return __builtin_sqrtf(value); }
inline double sqrt(double value) { return __builtin_sqrt(value); }

template <class A, class B>
constexpr auto min(A a, B b) {
  return a < b ? a : b;
}
template <class A, class B>
constexpr auto max(A a, B b) {
  return a < b ? b : a;
}

/// Calls a kernel as a launch does: with copies of what the pointers point to.
template <class... Parameters>
void call_kernel(void (*kernel)(Parameters...), void** arguments) {
  int i = 0;
  struct Call {
    Call(void (*kernel)(Parameters...), const Parameters&... values) { kernel(values...); }
  };
  Call{kernel, *static_cast<const Parameters*>(arguments[i++])...};
}
