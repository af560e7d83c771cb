// The depthwise kernels, for one channel of x and of y in each group. Memory bounds them, so
// neighbouring threads go along whichever axis lies innermost. Each thread keeps a few sums along
// the width, which share their addresses and a factor.

/// A thread has a run of results of one row.
inline void depthwise_job(Launch launch, constant Parameters& p, threadgroup float*) {
  long index = launch.job * kThreads + launch.lane;
  long channel = p.channels_last != 0 ? divmod(index, p.groups) : 0;
  Site site;
  site.at[2] = divmod(index, ceil_div(target_extent(p, 2), kRun)) * kRun;
  site.at[1] = divmod(index, target_extent(p, 1));
  site.at[0] = divmod(index, target_extent(p, 0));
  if (p.channels_last == 0) channel = divmod(index, p.groups);
  site.outer = index;
  if (site.outer >= p.batch) return;

  float sums[kRun] = {};
  Site tap = {0, {0, 0, 0}};
  Site met = site;
  for (tap.at[0] = 0; tap.at[0] < p.axes[0].taps; ++tap.at[0]) {
    if ((met.at[0] = partner(p, 0, site.at[0], tap.at[0])) < 0) continue;
    for (tap.at[1] = 0; tap.at[1] < p.axes[1].taps; ++tap.at[1]) {
      if ((met.at[1] = partner(p, 1, site.at[1], tap.at[1])) < 0) continue;
      for (tap.at[2] = 0; tap.at[2] < p.axes[2].taps; ++tap.at[2]) {
        const float weight = weight_at(launch, p, tap, channel, 0, 0);
        for (int i = 0; i < kRun; ++i) {
          met.at[2] = partner(p, 2, site.at[2] + i, tap.at[2]);
          if (met.at[2] >= 0) sums[i] += weight * source_at(launch, p, met, channel);
        }
      }
    }
  }
  for (int i = 0; i < kRun && site.at[2] < target_extent(p, 2); ++i, ++site.at[2]) {
    store_result(launch, p, site, channel, sums[i]);
  }
}
FALTUNG_KERNEL(depthwise, 1)

/// A job is one split of a few neighbouring taps, for `channel_lanes` channels.
inline void depthwise_weight_job(Launch launch, constant Parameters& p, threadgroup float* shared) {
  const int across = int(p.channel_lanes);
  const int along = kThreads / across;
  const int site_lane = launch.lane / across;
  long split = launch.job;
  const long first_tap = divmod(split, ceil_div(p.axes[2].taps, kTapsAtOnce)) * kTapsAtOnce;
  const long r = divmod(split, p.axes[0].taps * p.axes[1].taps) * p.axes[2].taps + first_tap;
  const long channel = divmod(split, ceil_div(p.groups, across)) * across + launch.lane % across;
  const int count = int(min(long(kTapsAtOnce), p.axes[2].taps - first_tap));
  const Site tap = tap_at(p, r);

  LongSum sums[kTapsAtOnce] = {};
  const long end = channel < p.groups ? split_start(p, split + 1) : 0;
  const Site step = target_site(p, along);
  Site site = target_site(p, split_start(p, split) + site_lane);
  for (long i = split_start(p, split) + site_lane; i < end; i += along, advance(p, site, step)) {
    Site met = partner(p, site, tap);
    const float dy = widened(launch.y[offset_of(p.y, site, channel)]);
    for (int k = 0; k < count; ++k) {
      met.at[2] = partner(p, 2, site.at[2], first_tap + k);
      if (exists(met)) add(sums[k], dy * source_at(launch, p, met, channel));
    }
  }

  for (int k = 0; k < count; ++k) shared[k * kThreads + launch.lane] = total(sums[k]);
  await_threadgroup();
  // Each of a channel's first threads adds up one tap.
  if (site_lane < count && channel < p.groups) {
    float sum = 0;
    for (int i = 0; i < along; ++i)
      sum += shared[site_lane * kThreads + i * across + launch.lane % across];
    store_split(launch, p, channel * all_taps(p) + r + site_lane, split, sum);
  }
  await_threadgroup();  // The next job writes the same places.
}
FALTUNG_KERNEL(depthwise_weight, kTapsAtOnce* kThreads)
