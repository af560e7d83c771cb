// What all Metal kernels share. The library joins these files into one source for each dtype, and
// defines FALTUNG_F32, FALTUNG_F16 or FALTUNG_BF16 before them. Sums are kept in float.
//
// Metal 3.1 is C++14 without lambdas, and every pointer and reference names its address space.

using namespace faltung::kernels;

#if defined(FALTUNG_BF16)
typedef ushort Element;
inline float widened(Element bits) { return as_type<float>(uint(bits) << 16); }
inline Element rounded(float value) {
  const uint bits = as_type<uint>(value);
  return isnan(value) ? Element(0x7fff) : Element((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}
#else
#if defined(FALTUNG_F16)
typedef half Element;
#else
typedef float Element;
#endif
inline float widened(Element value) { return float(value); }
inline Element rounded(float value) { return Element(value); }
#endif

/// A kernel's view of its launch.
struct Launch {
  device Element* x;
  device Element* w;
  device Element* y;
  device Element* bias;
  device float* partials;
  long job;
  int lane;  ///< In the threadgroup.
  uint simd_lane, simdgroup, simdgroups;
};

/// Defines the kernel `name`, which calls `name##_job` for each job with so many floats of
/// threadgroup memory.
#define FALTUNG_KERNEL(name, floats)                                                            \
  kernel void name(                                                                             \
      device char* x [[buffer(0)]], device char* w [[buffer(1)]], device char* y [[buffer(2)]], \
      device char* bias [[buffer(3)]], device char* workspace [[buffer(4)]],                    \
      constant Parameters& p [[buffer(5)]], uint group [[threadgroup_position_in_grid]],        \
      uint groups [[threadgroups_per_grid]], uint lane [[thread_position_in_threadgroup]],      \
      uint simd_lane [[thread_index_in_simdgroup]],                                             \
      uint simdgroup [[simdgroup_index_in_threadgroup]],                                        \
      uint simdgroups [[simdgroups_per_threadgroup]]) {                                         \
    threadgroup float shared[floats];                                                           \
    Launch launch = {(device Element*)(x + p.offsets[kX]),                                      \
                     (device Element*)(w + p.offsets[kW]),                                      \
                     (device Element*)(y + p.offsets[kY]),                                      \
                     (device Element*)(bias + p.offsets[kBias]),                                \
                     (device float*)(workspace + p.offsets[kWorkspace]),                        \
                     long(group),                                                               \
                     int(lane),                                                                 \
                     simd_lane,                                                                 \
                     simdgroup,                                                                 \
                     simdgroups};                                                               \
    for (; launch.job < p.jobs; launch.job += groups) name##_job(launch, p, shared);            \
  }

inline void await_threadgroup() { threadgroup_barrier(mem_flags::mem_threadgroup); }

inline long ceil_div(long a, long b) { return (a + b - 1) / b; }

/// Divides `number` in place, and returns the remainder.
inline long divmod(thread long& number, long radix) {
  const long digit = number % radix;
  number /= radix;
  return digit;
}

/// A sample and a position in it, or a filter and one of its taps.
struct Site {
  long outer, at[3];
};

inline long offset_of(constant Strides& strides, Site site, long channel) {
  return site.outer * strides.outer + channel * strides.channel + site.at[0] * strides.spatial[0] +
         site.at[1] * strides.spatial[1] + site.at[2] * strides.spatial[2];
}

/// The windows of the data pass lie on x, and those of the others on y.
inline long target_extent(constant Parameters& p, int a) {
  return p.pass == kData ? p.axes[a].in : p.axes[a].out;
}
inline long target_sites(constant Parameters& p) {
  return p.batch * target_extent(p, 0) * target_extent(p, 1) * target_extent(p, 2);
}
inline long all_taps(constant Parameters& p) {
  return p.axes[0].taps * p.axes[1].taps * p.axes[2].taps;
}

inline Site target_site(constant Parameters& p, long index) {
  Site site;
  for (int a = 2; a >= 0; --a) site.at[a] = divmod(index, target_extent(p, a));
  site.outer = index;
  return site;
}

/// Adds two sites' indices, with no division.
inline void advance(constant Parameters& p, thread Site& site, Site step) {
  long carry = 0;
  for (int a = 2; a >= 0; --a) {
    site.at[a] += step.at[a] + carry;
    carry = site.at[a] >= target_extent(p, a) ? 1 : 0;
    site.at[a] -= carry * target_extent(p, a);
  }
  site.outer += step.outer + carry;
}

inline Site tap_at(constant Parameters& p, long index) {
  Site tap;
  for (int a = 2; a >= 0; --a) tap.at[a] = divmod(index, p.axes[a].taps);
  tap.outer = index;
  return tap;
}

/// Along one axis, the position in the source that a tap of a window meets. Negative if none.
inline long partner(constant Parameters& p, int a, long position, long tap) {
  constant Extents& axis = p.axes[a];
  if (p.pass != kData) {
    const long in = position * axis.stride + tap * axis.dilation - axis.pad;
    return in < axis.in ? in : -1;
  }
  const long start = position + axis.pad - tap * axis.dilation;
  const long out = axis.stride == 1 ? start : start / axis.stride;
  return out * axis.stride == start && out < axis.out ? out : -1;
}

inline Site partner(constant Parameters& p, Site site, Site tap) {
  for (int a = 0; a < 3; ++a) site.at[a] = partner(p, a, site.at[a], tap.at[a]);
  return site;
}

inline bool exists(Site site) { return (site.at[0] | site.at[1] | site.at[2]) >= 0; }

/// For the forward and the data pass: the channels of one group that are summed, and written.
inline long summed_channels(constant Parameters& p) {
  return p.pass == kData ? p.out_channels : p.in_channels;
}
inline long own_channels(constant Parameters& p) {
  return p.pass == kData ? p.in_channels : p.out_channels;
}

inline float source_at(Launch launch, constant Parameters& p, Site site, long channel) {
  return widened(p.pass == kData ? launch.y[offset_of(p.y, site, channel)]
                                 : launch.x[offset_of(p.x, site, channel)]);
}

inline float weight_at(Launch launch, constant Parameters& p, Site tap, long group, long own,
                       long summed) {
  tap.outer = group * p.out_channels + (p.pass == kData ? summed : own);
  return widened(launch.w[offset_of(p.w, tap, p.pass == kData ? own : summed)]);
}

inline void store(device Element* place, constant Parameters& p, float sum) {
  *place = rounded(p.accumulate != 0 ? sum + widened(*place) : sum);
}

/// The epilogue of the forward and the data pass.
inline void store_result(Launch launch, constant Parameters& p, Site site, long channel,
                         float sum) {
  if (p.has_bias != 0) sum += widened(launch.bias[channel * p.bias_stride]);
  store(p.pass == kData ? launch.x + offset_of(p.x, site, channel)
                        : launch.y + offset_of(p.y, site, channel),
        p, sum);
}

inline long all_weights(constant Parameters& p) {
  return p.groups * p.out_channels * p.in_channels * all_taps(p);
}

inline void store_weight(Launch launch, constant Parameters& p, long index, float sum) {
  Site tap = tap_at(p, index);
  const long channel = divmod(tap.outer, p.in_channels);
  store(launch.w + offset_of(p.w, tap, channel), p, sum);
}

/// A weight's gradient from one split, by the weight's index in logical order.
inline void store_split(Launch launch, constant Parameters& p, long index, long split, float sum) {
  if (p.splits == 1) {
    store_weight(launch, p, index, sum);
  } else {
    launch.partials[split * all_weights(p) + index] = sum;
  }
}

/// The first site of a split, or for one past the last their count.
inline long split_start(constant Parameters& p, long split) {
  return min(split * ceil_div(target_sites(p), p.splits), target_sites(p));
}

/// A long sum, kept in blocks so that its rounding error grows slowly.
struct LongSum {
  float done, block;
  uint count;
};

inline void add(thread LongSum& sum, float term) {
  sum.block += term;
  if (++sum.count % 256 != 0) return;
  sum.done += sum.block;
  sum.block = 0;
}

inline float total(LongSum sum) { return sum.done + sum.block; }
