// The tiles of the causal kernel for tensor cores, and how they move between the tensors and shared
// memory. There each channel has a plane of adjacent positions, whatever the tensor's layout.
//
// The body of the tile's segment moves in chunks of 16 bytes. Its edges, and all of a tensor whose
// chunks are not aligned, are seen to one by one.
#pragma once

#include "backends/gpu/families/causal/formula.cuh"

namespace faltung::gpu::kernels {

/// A range of positions.
struct Span {
  int begin, end;

  bool holds(int position) const { return begin <= position && position < end; }
  Span operator&(Span other) const { return {max(begin, other.begin), min(end, other.end)}; }
};

/// One step of a block, within one segment. The next segment starts a new tile.
class CausalTile {
 public:
  /// A block's stretch is a range of positions, in samples that are rounded up to whole tiles.
  CausalTile(const Pointers& pointers, const CausalArguments& arguments, int advance, int part)
      : segment(pointers, arguments), arguments_(arguments), advance_(advance) {
    Long row = Long{part} * arguments.stretch;
    first = static_cast<int>(divmod(row, tiles_in_sample())) * advance;
    sample = static_cast<int>(row);
    limit_ = first + arguments.stretch * advance;
    segment.seek(first);
  }

  /// False if the block has had all its tiles.
  bool step() {
    int position = own().end;
    if (position == arguments_.length) {
      position = 0;
      limit_ -= tiles_in_sample() * advance_;
      if (++sample == arguments_.batch) return false;
    }
    if (position >= limit_) return false;
    first = position & ~15;
    segment.seek(position);
    return true;
  }

  Span whole_segment() const { return {segment.start, segment.end}; }
  /// Where the next tile or the next block takes over, if the segment goes on.
  int handover() const { return min(first + advance_, limit_); }
  /// The positions whose results are this step's.
  Span own() const { return whole_segment() & Span{first, handover()}; }

  SegmentCursor segment;
  int sample;
  int first;  ///< Its first position, which starts a sector of memory.

 private:
  int tiles_in_sample() const { return (arguments_.length - 1) / advance_ + 1; }

  const CausalArguments& arguments_;
  int advance_;
  int limit_;  // The end of the stretch, from the start of this sample.
};

/// Moves one tensor's part of a tile: kPositions of them, which start kBefore ahead of the tile's
/// first, and lie kOffset bytes into each channel's shared memory.
template <class T, CausalBandsConfig kConfig, bool kChannelsLast, int kOffset, int kBefore,
          int kPositions>
class TileMover {
 public:
  TileMover(void* tensor, const Rows& rows, const CausalArguments& arguments, int first_channel,
            int warp)
      : tensor_(static_cast<T*>(tensor)),
        rows_(rows),
        arguments_(arguments),
        first_channel_(first_channel),
        warp_(warp) {}

  static T* plane(int channel) {
    return reinterpret_cast<T*>(shared_memory() + kConfig.offset_of(channel) + kOffset);
  }

  /// Starts loading a tile into registers, with zeros for the chunks outside its segment.
  void fetch(const CausalTile& tile) {
    for_each_chunk(tile, fetched(tile), [&](Chunk& chunk, const T* element, bool is_inside) {
      load_or_clear(chunk.words, element, is_inside);
    });
  }

  /// Puts what was fetched into the planes.
  void stash() {
    for_each_word_or_chunk(
        [](unsigned& word, Chunk(&pair)[2], int channel) {
          word = pick_halves(pair[0].words[channel / 2], pair[1].words[channel / 2], channel % 2);
        },
        [](T* place, Chunk& chunk) { chunk.store(place); });
  }

  /// The warp fills in what was not fetched, from `reach` positions before the segment on, and
  /// clears what came along from other segments.
  template <class Value>
  void load_edges(const CausalTile& tile, int channel, int reach, const Value& value) const {
    const Span wanted{tile.segment.start - reach, tile.segment.end};
    const Span chunks = fetched(tile);
    const Span all{min(wanted.begin, chunks.begin), max(wanted.end, chunks.end)};
    for_each_edge(tile, all, chunks & tile.whole_segment(), [&](int position, int place) {
      const float exact = wanted.holds(position) ? value(position) : 0;
      Pack<T, 1>::of(&exact).store(plane(channel) + place);
    });
  }

  /// Stores the body's part of the tile's own positions.
  void store(const CausalTile& tile) {
    unsigned before = 0;
    for_each_word_or_chunk(
        [&](unsigned& word, Chunk(&pair)[2], int channel) {
          if (channel % 2 == 1) {
            pair[0].words[channel / 2] = pick_halves(before, word, 0);
            pair[1].words[channel / 2] = pick_halves(before, word, 1);
          }
          before = word;
        },
        [](T* place, Chunk& chunk) { chunk = Chunk::load(place); });
    for_each_chunk(tile, body(tile) & tile.own(), [&](Chunk& chunk, T* element, bool is_inside) {
      if (is_inside) chunk.store(element);
    });
  }

  /// The warp stores the rest of them.
  void store_edges(const CausalTile& tile, int channel) const {
    await_warp();
    for_each_edge(tile, tile.own(), body(tile), [&](int position, int place) {
      tensor_[rows_.at(tile.sample, first_channel_ + channel, position)] = plane(channel)[place];
    });
  }

 private:
  using Chunk = Pack<T, kCausalRun>;

  // Channels-first, a warp moves its own channels, and its lanes take adjacent chunks.
  // Channels-last, it takes 16 positions of 32 channels in a round. A lane has two adjacent
  // positions of eight channels, which make a word in each of eight planes.
  static constexpr int kWarpsAcross = kChannelsLast ? kConfig.channels() / 32 : 1;
  static constexpr int kInRound = kChannelsLast ? kConfig.warps / kWarpsAcross * 16 : 32 * 8;
  static constexpr int kRounds = (kPositions - 1) / kInRound + 1;
  static constexpr int kChunks = kChannelsLast ? 2 : kConfig.channels_per_warp;

  static int lane() { return threadIdx.x % 32; }
  int own_channel() const {
    return kChannelsLast ? warp_ % kWarpsAcross * 32 + lane() % 4 * 8
                         : warp_ * kConfig.channels_per_warp;
  }
  int own_place(int round) const {
    return round * kInRound +
           (kChannelsLast ? warp_ / kWarpsAcross * 16 + lane() / 4 * 2 : lane() * 8);
  }
  bool takes_part(int round) const {
    if ((round + 1) * kInRound <= kPositions) return true;
    return (kChannelsLast ? round * kInRound + warp_ / kWarpsAcross * 16 : own_place(round)) <
           kPositions;
  }

  /// The low halves of two words, or their high halves.
  static unsigned pick_halves(unsigned first, unsigned second, int half) {
    return __byte_perm(first, second, half == 0 ? 0x5410 : 0x7632);
  }

  /// The chunks that the segment has a part in, as far as they lie in the tensor.
  Span fetched(const CausalTile& tile) const {
    const auto [start, end] = tile.whole_segment();
    if constexpr (kChannelsLast) return {start, end};
    if (!arguments_.whole_runs) return {end, end};
    return {start & ~7, min(end + 7, arguments_.length) & ~7};
  }

  /// The chunks that are the segment's alone.
  Span body(const CausalTile& tile) const {
    const auto [start, end] = tile.whole_segment();
    if constexpr (kChannelsLast) return {start, end};
    const int begin = arguments_.whole_runs ? min((start + 7) & ~7, end) : end;
    return {begin, max(end & ~7, begin)};
  }

  template <class Visit>
  void for_each_chunk(const CausalTile& tile, Span span, const Visit& visit) {
    const int channel = first_channel_ + own_channel();
    const int position = tile.first - kBefore + own_place(0);
    const int count = max(min(span.end, tile.first - kBefore + kPositions) - span.begin, 0);
    const Long along = kChannelsLast ? rows_.position : 1;
    T* const base = tensor_ + tile.sample * rows_.outer +
                    channel * (kChannelsLast ? 1 : rows_.channel) + position * along;
#pragma unroll
    for (int i = 0; i < kRounds * kChunks; ++i) {
      const int further = i / kChunks * kInRound + (kChannelsLast ? i % kChunks : 0);
      const int across = kChannelsLast ? 0 : i % kChunks;
      visit(held_[i / kChunks][i % kChunks], base + further * along + across * rows_.channel,
            within(position - span.begin + further,
                   channel + across < arguments_.channels ? count : 0));
    }
  }

  /// Pairs what the thread holds with its places in the planes.
  template <class OfWord, class OfChunk>
  void for_each_word_or_chunk(const OfWord& of_word, const OfChunk& of_chunk) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (!takes_part(round)) continue;
      // Both kinds of neighbours are among eight channels, which lie a fixed pitch apart.
      T* const first = plane(own_channel()) + own_place(round);
#pragma unroll
      for (int i = 0; i < (kChannelsLast ? 8 : kChunks); ++i) {
        T* const place = first + i * (kConfig.pitch() / 2);
        if constexpr (kChannelsLast) {
          of_word(*reinterpret_cast<unsigned*>(place), held_[round], i);
        } else {
          of_chunk(place, held_[round][i]);
        }
      }
    }
  }

  /// Over the tile's positions that lie in `outer`, but not in `inner`.
  template <class Visit>
  void for_each_edge(const CausalTile& tile, Span outer, Span inner, const Visit& visit) const {
    const int origin = tile.first - kBefore;
    const Span span = outer & Span{origin, origin + kPositions};
    const Span skipped = span & inner;
    const int count = max(skipped.end - skipped.begin, 0);
#pragma unroll 1
    for (int i = span.begin + lane(); i < span.end - count; i += 32) {
      const int position = i < skipped.begin ? i : i + count;
      visit(position, position - origin);
    }
    await_warp();
  }

  T* tensor_;
  const Rows& rows_;
  const CausalArguments& arguments_;
  int first_channel_;
  int warp_;
  Chunk held_[kRounds][kChunks];
};

}  // namespace faltung::gpu::kernels
