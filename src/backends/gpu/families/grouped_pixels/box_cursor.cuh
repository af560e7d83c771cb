// Moving a tensor's boxes with the block's own threads, in vectors of as few as two channels.
#pragma once

#include "backends/gpu/families/grouped_pixels/steps.cuh"

namespace faltung::gpu::kernels {

/// It takes the boxes in the order of the steps. The slices of a job differ only in their depth, so
/// a thread works its other coordinates out once.
template <class T, GroupedPixelsConfig kConfig, PixelBox kBox>
class BoxCursor {
 public:
  BoxCursor(T* data, const PixelTensor& tensor) : data_(data), tensor_(tensor) {}

  /// The job's boxes follow this one. Only the slices from `begin` to `end` are moved.
  void start(const Origin& origin, int begin, int end) {
    const Share share;
    const int channel = origin.channel + share.channel;
    const int first_row = origin.at[1] + share.first_row;
    const int first_column = origin.at[2] + share.first_column;
    sample_ = data_ + origin.sample * tensor_.sample_stride;
    offset_ = channel + tensor_.offset(origin.at[0], first_row, first_column);
    begin = max(begin, 0);
    slice_ = origin.at[0] - begin;
    slices_ = channel < tensor_.channels ? max(min(end, tensor_.extent[0]) - begin, 0) : 0;
    inside_ = 0;
    share.for_each_pixel([&](int index, int row, int column, int /*offset*/) {
      if (within(first_row + row, tensor_.extent[1]) &
          within(first_column + column, tensor_.extent[2])) {
        inside_ |= 1U << index;
      }
    });
  }

  /// Starts the next box's copies. What lies outside the tensor becomes zero.
  void load(char* box) {
    move([&](T* from, int to, bool inside) {
      copy_or_clear<kConfig.vector * sizeof(T)>(box + to, from, inside);
    });
  }

  void store(const char* box) {
    move([&](T* to, int from, bool inside) {
      store_if(to, Pack<T, kConfig.vector>::load(reinterpret_cast<const T*>(box + from)).words,
               inside);
    });
  }

 private:
  using Share = BoxShare<kConfig, kBox>;

  template <class Visit>
  void move(const Visit& visit) {
    const unsigned inside = within(slice_++, slices_) ? inside_ : 0;
    Share().for_each_pixel([&](int index, int row, int column, int offset) {
      visit(advance(sample_, offset_ + tensor_.offset(0, row, column), sizeof(T)), offset,
            (inside >> index & 1) != 0);
    });
    offset_ += tensor_.strides[0];
  }

  T* data_;
  const PixelTensor& tensor_;
  T* sample_ = nullptr;
  unsigned offset_ = 0;
  unsigned inside_ = 0;  ///< A bit for each of the thread's pixels.
  int slice_ = 0;
  int slices_ = 0;
};

}  // namespace faltung::gpu::kernels
