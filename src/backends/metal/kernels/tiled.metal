// The tiled kernels are an implicit GEMM for layers with many channels. A threadgroup has 64 by 64
// results, and each thread 4 by 4 of them. In each step the threads fill threadgroup memory with 16
// terms of both factors, with zeros where there are none. The multiply-adds bound it.
//
//   pass             rows             columns          terms
//   forward, data    target's sites   its channels     taps, and the source's channels
//   weight           x's channels     y's channels     y's sites, for one tap

enum { kFactorFloats = kTileDepth * kTileSide, kSpread = 16, kPerThread = 4 };

struct Tile {
  float done[kPerThread][kPerThread], block[kPerThread][kPerThread];
  uint steps;
};

inline int row_of(Launch launch, int i) { return launch.lane % kSpread + i * kSpread; }
inline int column_of(Launch launch, int j) { return launch.lane / kSpread + j * kSpread; }

/// Threadgroup memory holds the rows' factor and then the columns', each with its terms outermost.
inline void multiply(Launch launch, threadgroup const float* shared, thread Tile& tile) {
  await_threadgroup();
  for (int term = 0; term < kTileDepth; ++term) {
    threadgroup const float* const a = shared + term * kTileSide;
    for (int j = 0; j < kPerThread; ++j) {
      const float b = a[kFactorFloats + column_of(launch, j)];
      for (int i = 0; i < kPerThread; ++i) tile.block[i][j] += a[row_of(launch, i)] * b;
    }
  }
  await_threadgroup();  // The next step overwrites the factors.
  if (++tile.steps % 16 != 0) return;
  for (int i = 0; i < kPerThread; ++i) {
    for (int j = 0; j < kPerThread; ++j) {
      tile.done[i][j] += tile.block[i][j];
      tile.block[i][j] = 0;
    }
  }
}

inline void tiled_job(Launch launch, constant Parameters& p, threadgroup float* shared) {
  long group = launch.job;
  const long first_own = divmod(group, ceil_div(own_channels(p), kTileSide)) * kTileSide;
  const long first_site = divmod(group, ceil_div(target_sites(p), kTileSide)) * kTileSide;
  // A thread loads a few terms of one row, and of one column.
  const int line = launch.lane % kTileSide;
  const Site site = target_site(p, first_site + line);
  const long own = first_own + line;

  Tile tile = {};
  for (long r = 0; r < all_taps(p); ++r) {
    const Site tap = tap_at(p, r);
    const Site met = partner(p, site, tap);
    const bool has_source = site.outer < p.batch && exists(met);
    for (long first = 0; first < summed_channels(p); first += kTileDepth) {
      for (int term = launch.lane / kTileSide; term < kTileDepth; term += kThreads / kTileSide) {
        const long c = first + term;
        const bool is_term = c < summed_channels(p);
        threadgroup float* const place = shared + term * kTileSide + line;
        place[0] = is_term && has_source ? source_at(launch, p, met, group * summed_channels(p) + c)
                                         : 0.0f;
        place[kFactorFloats] =
            is_term && own < own_channels(p) ? weight_at(launch, p, tap, group, own, c) : 0.0f;
      }
      multiply(launch, shared, tile);
    }
  }

  for (int i = 0; i < kPerThread; ++i) {
    const Site target = target_site(p, first_site + row_of(launch, i));
    for (int j = 0; j < kPerThread; ++j) {
      if (target.outer >= p.batch || first_own + column_of(launch, j) >= own_channels(p)) continue;
      const long channel = group * own_channels(p) + first_own + column_of(launch, j);
      float sum = tile.done[i][j] + tile.block[i][j];
      // The zeros that stand for missing terms may have met a weight that is not finite.
      if (isnan(sum)) sum = window_sum(launch, p, target, channel);
      store_result(launch, p, target, channel, sum);
    }
  }
}
FALTUNG_KERNEL(tiled, 2 * kFactorFloats)

inline void tiled_weight_job(Launch launch, constant Parameters& p, threadgroup float* shared) {
  long split = launch.job;
  const long r = divmod(split, all_taps(p));
  const long first_c = divmod(split, ceil_div(p.in_channels, kTileSide)) * kTileSide;
  const long first_k = divmod(split, ceil_div(p.out_channels, kTileSide)) * kTileSide;
  const long group = divmod(split, p.groups);
  const Site tap = tap_at(p, r);

  // A thread loads one term of a few rows and columns.
  const int term = launch.lane % kTileDepth;
  const Site step = target_site(p, kTileDepth);
  const long end = split_start(p, split + 1);
  Site site = target_site(p, split_start(p, split) + term);
  Tile tile = {};
  for (long first = split_start(p, split); first < end;
       first += kTileDepth, advance(p, site, step)) {
    const Site met = partner(p, site, tap);
    const bool is_term = first + term < end && exists(met);
    for (int line = launch.lane / kTileDepth; line < kTileSide; line += kThreads / kTileDepth) {
      const long c = first_c + line;
      const long k = first_k + line;
      threadgroup float* const place = shared + term * kTileSide + line;
      place[0] = is_term && c < p.in_channels ? source_at(launch, p, met, group * p.in_channels + c)
                                              : 0.0f;
      place[kFactorFloats] =
          is_term && k < p.out_channels
              ? widened(launch.y[offset_of(p.y, site, group * p.out_channels + k)])
              : 0.0f;
    }
    multiply(launch, shared, tile);
  }

  for (int i = 0; i < kPerThread; ++i) {
    for (int j = 0; j < kPerThread; ++j) {
      const long c = first_c + row_of(launch, i);
      const long k = first_k + column_of(launch, j);
      if (c >= p.in_channels || k >= p.out_channels) continue;
      const long index = ((group * p.out_channels + k) * p.in_channels + c) * all_taps(p) + r;
      store_split(launch, p, index, split, tile.done[i][j] + tile.block[i][j]);
    }
  }
}
FALTUNG_KERNEL(tiled_weight, 2 * kFactorFloats)
