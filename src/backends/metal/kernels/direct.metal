// The general kernels take every problem. They follow the formula one product at a time, so they
// are bound by address arithmetic. The copy and the reduction of partial sums are here too.

/// One result of the forward or the data pass, with no product that the formula lacks.
inline float window_sum(Launch launch, constant Parameters& p, Site site, long channel) {
  const long group = channel / own_channels(p);
  const long own = channel % own_channels(p);
  LongSum sum = {0, 0, 0};
  Site tap = {0, {0, 0, 0}};
  Site met = site;
  for (tap.at[0] = 0; tap.at[0] < p.axes[0].taps; ++tap.at[0]) {
    if ((met.at[0] = partner(p, 0, site.at[0], tap.at[0])) < 0) continue;
    for (tap.at[1] = 0; tap.at[1] < p.axes[1].taps; ++tap.at[1]) {
      if ((met.at[1] = partner(p, 1, site.at[1], tap.at[1])) < 0) continue;
      for (tap.at[2] = 0; tap.at[2] < p.axes[2].taps; ++tap.at[2]) {
        if ((met.at[2] = partner(p, 2, site.at[2], tap.at[2])) < 0) continue;
        for (long c = 0; c < summed_channels(p); ++c) {
          add(sum, source_at(launch, p, met, group * summed_channels(p) + c) *
                       weight_at(launch, p, tap, group, own, c));
        }
        if (isnan(sum.block)) return sum.block;
      }
    }
  }
  return total(sum);
}

/// A thread's element of the target, in the order in which they lie. False past the last.
inline bool find_element(Launch launch, constant Parameters& p, thread Site& site,
                         thread long& channel) {
  const long channels = p.groups * own_channels(p);
  long index = launch.job * kThreads + launch.lane;
  if (p.channels_last != 0) channel = divmod(index, channels);
  site = target_site(p, index);
  if (p.channels_last == 0) channel = divmod(site.outer, channels);
  return site.outer < p.batch;
}

inline void direct_job(Launch launch, constant Parameters& p, threadgroup float*) {
  Site site;
  long channel = 0;
  if (find_element(launch, p, site, channel))
    store_result(launch, p, site, channel, window_sum(launch, p, site, channel));
}
FALTUNG_KERNEL(direct, 1)

/// Writes x to y, or adds it. The two have y's extents.
inline void copy_elements_job(Launch launch, constant Parameters& p, threadgroup float*) {
  Site site;
  long channel = 0;
  if (!find_element(launch, p, site, channel)) return;
  store(launch.y + offset_of(p.y, site, channel), p, source_at(launch, p, site, channel));
}
FALTUNG_KERNEL(copy_elements, 1)

/// A job is one split of one weight's sum.
inline void direct_weight_job(Launch launch, constant Parameters& p, threadgroup float* shared) {
  long split = launch.job;
  const long index = divmod(split, all_weights(p));
  Site tap = tap_at(p, index);
  const long c = divmod(tap.outer, p.in_channels);
  const long x_channel = tap.outer / p.out_channels * p.in_channels + c;

  LongSum sum = {0, 0, 0};
  const long first = split_start(p, split) + launch.lane;
  const long end = split_start(p, split + 1);
  if (first < end) {
    const Site step = target_site(p, kThreads);
    Site site = target_site(p, first);
    for (long i = first; i < end; i += kThreads, advance(p, site, step)) {
      const Site met = partner(p, site, tap);
      if (p.pass != kChannelSum && !exists(met)) continue;
      const float x = p.pass == kChannelSum ? 1.0f : source_at(launch, p, met, x_channel);
      add(sum, x * widened(launch.y[offset_of(p.y, site, tap.outer)]));
    }
  }

  const float of_simdgroup = simd_sum(total(sum));
  if (launch.simd_lane == 0) shared[launch.simdgroup] = of_simdgroup;
  await_threadgroup();
  if (launch.lane == 0) {
    float all = 0;
    for (uint i = 0; i < launch.simdgroups; ++i) all += shared[i];
    store_split(launch, p, index, split, all);
  }
  await_threadgroup();  // The next job writes the same places.
}
FALTUNG_KERNEL(direct_weight, kThreads)

/// Adds the splits' partial sums in order, and rounds once.
inline void reduce_splits_job(Launch launch, constant Parameters& p, threadgroup float*) {
  const long index = launch.job * kThreads + launch.lane;
  if (index >= all_weights(p)) return;
  LongSum sum = {0, 0, 0};
  for (long split = 0; split < p.splits; ++split)
    add(sum, launch.partials[split * all_weights(p) + index]);
  store_weight(launch, p, index, total(sum));
}
FALTUNG_KERNEL(reduce_splits, 1)
