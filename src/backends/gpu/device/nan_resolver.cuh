// Deciding what a NaN among the sums of a weight pass should be.
//
// Tuned kernels round y up with zeros, and zero times a non-finite x is NaN, so a NaN may have come
// from outside a weight's window. Summing every such weight again would take a hundred times as
// long as the pass, and overflowed steps are routine. But a sum with a non-finite term is decided
// by those terms alone. So a block looks for them, cheapest first:
//
//  1. Each thread tries one product, which is enough where all of x or y is NaN.
//  2. The block scans each channel of y, and then of x, that an undecided weight reads: first at a
//     few sites that are spread over all samples, and then in full.
//  3. Only a weight that has no non-finite term is summed again.
//
// An infinite partial sum is never spurious, so callers leave out any weight whose partial sums
// already hold both infinities.
#pragma once

#include "backends/gpu/device/weight_sum.cuh"

namespace faltung::gpu::kernels {

/// The weights of one thread: neighbours along one of the two channel axes.
struct WeightRun {
  Weight first;
  bool along_inputs = false;

  Weight at(int i) const {
    Weight weight = first;
    (along_inputs ? weight.in_channel : weight.out_channel) += i;
    return weight;
  }
};

/// A whole block uses this together, with the first kResolverBytes of shared memory.
template <class T>
class NanResolver {
 public:
  /// Bit i of `open` marks a NaN for weight i of the run. Its sum goes to `sums[i * blockDim.x]`.
  NanResolver(const Pointers& pointers, const DeviceProblem& p, const WeightRun& run, unsigned open,
              Sum<T>* sums)
      : pointers_(pointers), p_(p), run_(run), open_(open), sums_(sums) {}

  void resolve() {
    try_one_product();
#pragma unroll 1
    for (int i = 0; i < 4; ++i) scan_channels(/*of_y=*/i % 2 == 0, /*sparse=*/i < 2);
    sum_the_rest();
  }

 private:
  /// Elements that each thread reads in one round of a scan.
  static constexpr int kInFlight = 8;

  static Long* board() { return reinterpret_cast<Long*>(shared_memory()); }
  static int lowest(unsigned bits) { return __ffs(static_cast<int>(bits)) - 1; }
  Sum<T>& sum(int i) const { return sums_[i * blockDim.x]; }

  /// The first thread that is `asking`, or -1. What that thread posted then lies on the board.
  static int elect(bool asking, Long post) {
    if (!__syncthreads_or(asking)) return -1;
    board()[threadIdx.x] = asking ? post : -1;
    __syncthreads();
    int thread = 0;
    while (board()[thread] < 0) ++thread;
    return thread;
  }

  /// Adds a product to a weight's sum unless it is finite. A NaN decides the weight.
  void add(int i, Sum<T> product) {
    if (!is_finite(product)) sum(i) += product;
    if (sum(i) != sum(i)) open_ &= ~(1U << i);
  }

  void try_one_product() {
    Site site{};
#pragma unroll
    for (int a = 0; a < 3; ++a) site.at[a] = p_.axes[a].out / 2;
#pragma unroll 1
    for (unsigned left = open_; left != 0; left &= left - 1) {
      const int i = lowest(left);
      sum(i) = 0;
      add(i, weight_term<T>(pointers_, p_, run_.at(i), site));
    }
  }

  Long channel_of(int i, bool of_y) const {
    return of_y ? run_.at(i).out_channel : run_.at(i).x_channel(p_);
  }

  void scan_channels(bool of_y, bool sparse) {
    unsigned left = open_;
    for (int thread;
         (thread = elect(left != 0, left != 0 ? channel_of(lowest(left), of_y) : 0)) >= 0;) {
      const Long channel = board()[thread];
      unsigned readers = 0;
#pragma unroll 1
      for (unsigned bits = left; bits != 0; bits &= bits - 1) {
        if (channel_of(lowest(bits), of_y) == channel) readers |= 1U << lowest(bits);
      }
      left &= ~readers;
      scan(of_y, channel, readers, sparse);
    }
  }

  /// Gives each non-finite element of a channel to the weights that read it. A sparse scan
  /// takes one round.
  void scan(bool of_y, Long channel, unsigned readers, bool sparse) {
    const Sites sites(p_, of_y);
    const Long round = kInFlight * blockDim.x;
    if (sparse && sites.count() <= round) return;
    const Long gap = sparse ? (sites.count() / round + 1) | 1 : 1;
    const Site step = sites.at(blockDim.x * gap);
    Site site = sites.at(threadIdx.x * gap);
#pragma unroll 1
    for (Long first = 0; __syncthreads_or(first < sites.count() && (readers & open_) != 0);
         first += round * gap) {
      unsigned found = 0;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, sites.advance(site, step)) {
        const Sum<T> value = site.sample < p_.batch ? value_at(of_y, site, channel) : 0;
        found |= is_finite(value) ? 0 : 1U << i;
      }
      if (!__syncthreads_or(found != 0)) continue;
      board()[threadIdx.x] = found;
      __syncthreads();
#pragma unroll 1
      for (unsigned thread = 0; thread < blockDim.x && (readers & open_) != 0; ++thread) {
#pragma unroll 1
        for (auto bits = static_cast<unsigned>(board()[thread]); bits != 0; bits &= bits - 1) {
          const Long index = first + (lowest(bits) * blockDim.x + thread) * gap;
          hand_out(of_y, sites.at(index), readers & open_);
        }
      }
    }
  }

  Sum<T> value_at(bool of_y, Site site, Long channel) const {
#pragma unroll
    for (int a = 0; a < 3 && !of_y; ++a) {
      const DeviceProblem::Axis& axis = p_.axes[a];
      site.at[a] = unpadded(axis.border, site.at[a] - sites_before_x(axis), axis.in);
    }
    return read(static_cast<const T*>(of_y ? pointers_.y : pointers_.x) +
                (of_y ? p_.y : p_.x).at(site.sample, channel, site.at));
  }

  void hand_out(bool of_y, Site site, unsigned readers) {
#pragma unroll
    for (int a = 0; a < 3 && !of_y; ++a) {
      site.at[a] =
          partner<false>(p_.axes[a], site.at[a] - sites_before_x(p_.axes[a]), run_.first.tap[a]);
    }
    if ((site.at[0] | site.at[1] | site.at[2]) < 0) return;
#pragma unroll 1
    for (; readers != 0; readers &= readers - 1) {
      add(lowest(readers), weight_term<T>(pointers_, p_, run_.at(lowest(readers)), site));
    }
  }

  void sum_the_rest() {
#pragma unroll 1
    for (unsigned bits = open_; bits != 0; bits &= bits - 1) {
      if (sum(lowest(bits)) != 0) open_ &= ~(1U << lowest(bits));  // It is infinite.
    }
    for (int thread;
         (thread = elect(open_ != 0, open_ != 0 ? run_.at(lowest(open_)).index(p_) : 0)) >= 0;) {
      const Weight weight = Weight::at(p_, board()[thread]);
      __syncthreads();  // The sum takes the board's memory.
      const Sum<T> exact = weight_gradient<T>(pointers_, p_, weight, 0, p_.positions());
      auto* const result = reinterpret_cast<Sum<T>*>(board());
      if (threadIdx.x == 0) *result = exact;
      __syncthreads();
      if (static_cast<int>(threadIdx.x) != thread) continue;
      sum(lowest(open_)) = *result;
      open_ &= open_ - 1;
    }
  }

  const Pointers& pointers_;
  const DeviceProblem& p_;
  WeightRun run_;
  unsigned open_;
  Sum<T>* sums_;
};

}  // namespace faltung::gpu::kernels
