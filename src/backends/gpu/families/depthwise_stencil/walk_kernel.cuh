// Depthwise convolution on channels-last volumes with no stride along the depth, in all three
// passes.
//
// Threads lie as in pixels_kernel.cuh, but each walks its tile along the depth. It loads one slice
// of the window for each step, and that meets a ring of the target's slices, one for each tap. So
// no slice is loaded and converted twice, and the next is on its way meanwhile. 3x3x3 is bound by
// multiply-adds in 16 bits.
#pragma once

#include "backends/gpu/families/depthwise_stencil/pixels_kernel.cuh"

namespace faltung::gpu::kernels {

/// One slice of a tile's window, as it lies in memory.
template <class T, Stencil kStencil>
class WindowSlice {
 public:
  template <class Source>
  void load(const Source& source, const Point& origin) {
    const auto rows = patch<kStencil.channels, kColumns, kStencil.axes[2].step>(source, origin);
#pragma unroll
    for (int h = 0; h < kRows; ++h) {
      const auto row = rows.row(0, h * kStencil.axes[1].step);
#pragma unroll
      for (int w = 0; w < kColumns; ++w) packs_[h][w] = row.load(w);
    }
  }

  /// Calls `meet(tap along the depth, output, tap, element)` for each product. The last three are
  /// as in `sweep`.
  template <class Meet>
  void sweep(const Meet& meet) const {
    constexpr Stencil s = kStencil;
    constexpr StencilAxis h = s.axes[1];
    constexpr StencilAxis w = s.axes[2];
#pragma unroll
    for (int line = 0; line < kRows * h.outputs * s.axes[0].kernel; ++line) {
      const int tap_d = line % s.axes[0].kernel;
      const int row = line / s.axes[0].kernel % h.outputs;
      const int input_row = line / s.axes[0].kernel / h.outputs;
      const int tap_h = h.tap(row, input_row, h.kernel);
      if (tap_h < 0) continue;
#pragma unroll
      for (int product = 0; product < w.kernel * w.outputs * s.channels; ++product) {
        const int channel = product % s.channels;
        const int column = product / s.channels % w.outputs;
        const int tap_w = product / s.channels / w.outputs;
        const int input = w.input(column, tap_w);
        if (input < 0) continue;
        meet(tap_d, (row * w.outputs + column) * s.channels + channel,
             ((tap_d * h.kernel + tap_h) * w.kernel + tap_w) * s.channels + channel,
             packs_[input_row][input][channel]);
      }
    }
  }

 private:
  static constexpr int kRows = kStencil.axes[1].inputs(kStencil.axes[1].kernel);
  static constexpr int kColumns = kStencil.axes[2].inputs(kStencil.axes[2].kernel);

  Pack<T, kStencil.channels> packs_[kRows][kColumns];
};

/// A tile's or a window's way through the slices of an image, up to `end`.
template <class Slices>
class Cursor {
 public:
  /// Slices before `begin` are empty too.
  Cursor(const Slices& image, const Point& start, int begin, int end)
      : image_(image), start_(start), slice_(start.at[0] - begin), slices_(max(end - begin, 0)) {
    image_.first += start.at[0] * image.slice;
  }

  bool is_empty() const { return !within(slice_, slices_); }
  /// The present slice alone, and the place in it.
  Slices image() const {
    Slices image = image_;
    image.extent[0] = is_empty() ? 0 : 1;
    return image;
  }
  Point place() const { return {0, start_.at[1], start_.at[2]}; }

  void advance() {
    image_.first += image_.slice;
    ++slice_;
  }

 private:
  Slices image_;
  Point start_;
  int slice_;
  int slices_;
};

/// Takes a tile from `position` up to the slice `end` of the target.
template <class T, Stencil kStencil, class Worker, class Source, class Target>
void walk_tile(Worker& worker, const Source& source, const Target& target, Point position,
               int end) {
  using Slice = Tile<T, kStencil>;
  constexpr int kTaps = kStencil.axes[0].kernel;
  const int first = position.at[0];
  const int steps = end - first + kTaps - 1;
  const Point origin = origin_of<kStencil>(position);
  Cursor<Source> windows(source, origin, 0, min(source.extent[0], origin.at[0] + steps));
  // A tile is read as it enters the ring, and written as it leaves.
  if constexpr (Worker::kWritesTarget) position.at[0] -= kTaps;
  Cursor<Target> tiles(target, position, first, end);

  Slice ring[kTaps] = {};
  WindowSlice<T, kStencil> next;
  typename Slice::Packs next_tile;
  const auto fetch = [&] {
    next.load(windows.image(), windows.place());
    if constexpr (Worker::kReadsTiles) ring[0].fetch(next_tile, tiles.image(), tiles.place());
  };
  fetch();
#pragma unroll 1
  for (int step = 0; step < steps; step += kTaps) {
    // Unrolled, the ring turns without a move.
#pragma unroll
    for (int newest = 0; newest < kTaps; ++newest) {
      const WindowSlice<T, kStencil> window = next;
      const bool is_empty = windows.is_empty();
      worker.start(ring[newest], next_tile);
      windows.advance();
      tiles.advance();
      fetch();
      // Hazard: without this branch, the compiler puts those loads off until the products are done.
      if (!is_empty) worker.meet(window, ring, newest);
      if constexpr (Worker::kWritesTarget)
        worker.store(ring[(newest + 1) % kTaps], tiles.image(), tiles.place());
    }
  }
}

template <class T, Stencil kStencil, int kRank, template <class, Stencil, bool> class Worker,
          int kSourcePixel, int kTargetPixel>
void depthwise_walk(const Pointers& pointers, const PixelsArguments& pixels) {
  const StencilArguments& arguments = pixels.stencil;
  const ThreadWork<kStencil, true> thread_work(arguments);
  Worker<T, kStencil, true> worker(pointers, thread_work);
  const auto for_each_walk = [&](const auto& visit) {
    for_each_pixel_tile<kRank>(thread_work, pixels, [&](int n, Point position) {
      position.at[0] *= pixels.walk;
      visit(n, position, min(position.at[0] + pixels.walk, arguments.target.extent[0]));
    });
  };
  if constexpr (kStencil.reversed) {
    if (worker.has_non_finite_weight()) {
      for_each_walk([&](int n, Point position, int end) {
        for (; position.at[0] < end; ++position.at[0]) worker.work_directly(pointers, n, position);
      });
      return worker.finish(pointers);
    }
  } else {
    __syncthreads();
  }

  for_each_walk([&](int n, const Point& position, int end) {
    walk_tile<T, kStencil>(
        worker, source_image<T, kRank, kSourcePixel>(pointers, thread_work, n),
        pixel_image<T, kRank, kTargetPixel>(target_of<T, kStencil>(pointers), arguments.target, n,
                                            thread_work.channel),
        position, end);
  });
  worker.finish(pointers);
}

}  // namespace faltung::gpu::kernels
