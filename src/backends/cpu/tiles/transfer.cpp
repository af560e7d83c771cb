#include "backends/cpu/tiles/transfer.hpp"

#include <cstdlib>
#include <span>

#include "backends/cpu/simd/activation.hpp"

namespace faltung::cpu {
namespace {

using Loops = std::span<Block::Loop>;

/// Brings the first loop that matches to the front, and keeps the order of the rest.
template <class Predicate>
void bring_forward(Loops loops, Predicate matches) {
  const auto found = std::find_if(loops.begin(), loops.end(), matches);
  if (found != loops.end()) std::rotate(loops.begin(), found, found + 1);
}

/// A move, and the loops around it.
template <class Kernel = Move>
struct Mover {
  Kernel move;
  int64_t from_bytes;
  int64_t to_bytes;

  /// Takes at least three loops, the innermost first.
  void start(Loops loops, const void* from, void* to) const {
    bring_forward(loops, [](const Block::Loop& loop) { return loop.to == 1; });
    if (loops[0].from != 1) {
      bring_forward(loops.subspan(1), [](const Block::Loop& loop) { return loop.from == 1; });
    }
    repeat({loops[2], loops[1], loops[0]}, loops.subspan(3), static_cast<const std::byte*>(from),
           static_cast<std::byte*>(to));
  }

  void repeat(const Block& block, Loops outer, const std::byte* from, std::byte* to) const {
    if (outer.empty()) return move(from, to, block);
    const Block::Loop loop = outer.back();
    for (int64_t i = 0; i < loop.size; ++i) {
      repeat(block, outer.first(outer.size() - 1), from + i * loop.from * from_bytes,
             to + i * loop.to * to_bytes);
    }
  }
};

void list_runs(std::span<const Transfer::Axis> outer, Elements first, int64_t bytes,
               Lookahead& lookahead) {
  const Transfer::Axis axis = outer.empty() ? Transfer::Axis{} : outer.back();
  if (outer.size() <= 1) {
    return lookahead.add(first.data, bytes, axis.size, axis.tensor * size_of(first.type.dtype));
  }
  for (int64_t i = 0; i < axis.size; ++i) {
    list_runs(outer.first(outer.size() - 1), first + i * axis.tensor, bytes, lookahead);
  }
}

}  // namespace

Transfer::Transfer(const Index& sizes, const Index& tensor, const Index& tile) {
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) along({sizes[dim], tensor[dim], tile[dim]});
}

Transfer& Transfer::along(const Axis& axis) {
  if (axis.size == 1) return *this;
  int at = rank_++;
  for (; at > 0 && std::abs(axes_[at - 1].tensor) > std::abs(axis.tensor); --at) {
    axes_[at] = axes_[at - 1];
  }
  axes_[at] = axis;
  return *this;
}

Transfer Transfer::merged() const {
  Transfer result;
  for (const Axis& axis : std::span(axes_).first(rank_)) {
    Axis& last = result.axes_[std::max(result.rank_ - 1, 0)];
    if (result.rank_ > 0 && axis.tensor == last.tensor * last.size &&
        axis.tile == last.tile * last.size) {
      last.size *= axis.size;
    } else {
      result.axes_[result.rank_++] = axis;
    }
  }
  return result;
}

void Transfer::load(Elements tensor, void* tile) const {
  const Transfer box = merged();
  std::array<Block::Loop, kMaxRank> loops;
  std::ranges::transform(box.axes_, loops.begin(), [](const Axis& axis) {
    return Block::Loop{.size = axis.size, .from = axis.tensor, .to = axis.tile};
  });
  const int bytes = size_of(tensor.type.dtype);
  const auto start = [&]<class Kernel>(Kernel move) {
    Mover<Kernel>{move, bytes, std::max(bytes, 4)}.start(Loops(loops).first(std::max(box.rank_, 3)),
                                                         tensor.data, tile);
  };
  if (!tensor.type.partner) return start(moves_for(tensor.type.dtype).load);
  start([partner = *tensor.type.partner, load = pairing_load()](
            const void* from, void* to, const Block& block) { load(from, partner, to, block); });
}

void Transfer::store(const void* tile, Elements tensor, bool add) const {
  const Transfer box = merged();
  std::array<Block::Loop, kMaxRank> loops;
  std::ranges::transform(box.axes_, loops.begin(), [](const Axis& axis) {
    return Block::Loop{.size = axis.size, .from = axis.tile, .to = axis.tensor};
  });
  const int bytes = size_of(tensor.type.dtype);
  const Moves moves = moves_for(tensor.type.dtype);
  Mover<>{add ? moves.add : moves.store, std::max(bytes, 4), bytes}.start(
      Loops(loops).first(std::max(box.rank_, 3)), tile, tensor.data);
}

void Transfer::activate(void* tile, DType dtype, const Activation& activation) const {
  Transfer box;
  for (const Axis& axis : axes_) box.along({axis.size, axis.tile, axis.tile});
  box = box.merged();
  std::array<Block::Loop, kMaxRank> loops;
  std::ranges::transform(box.axes_, loops.begin(), [](const Axis& axis) {
    return Block::Loop{.size = axis.size, .to = axis.tile};
  });
  const auto kernel = [&, activate = activation_for(dtype)](const void*, void* to,
                                                            const Block& block) {
    activate(activation, to, block);
  };
  Mover<decltype(kernel)>{kernel, 0, std::max(size_of(dtype), 4)}.start(
      Loops(loops).first(std::max(box.rank_, 3)), tile, tile);
}

void Transfer::announce(Elements tensor, Lookahead& lookahead) const {
  const int64_t element = size_of(tensor.type.dtype);
  Transfer box = *this;
  if (tensor.type.partner) box.along({2, *tensor.type.partner});
  for (Axis& axis : box.axes_) axis.tile = 0;  // So that only the tensor decides what merges.
  box = box.merged();
  std::span<const Axis> axes = std::span(box.axes_).first(box.rank_);
  int64_t bytes = element;
  // An axis extends the run if it leaves no whole line out.
  for (; !axes.empty() && axes.front().tensor >= 0; axes = axes.subspan(1)) {
    if (axes.front().tensor * element >= bytes + kLineBytes) break;
    bytes += (axes.front().size - 1) * axes.front().tensor * element;
  }
  list_runs(axes, tensor, bytes, lookahead);
}

double Transfer::cycles(DType dtype) const {
  constexpr double kSetUp = 150;
  constexpr double kBytesPerCycle = 10;
  constexpr double kRunStart = 30;  // A prefetcher needs a few lines to find a stream.

  double elements = 1;
  int64_t run = 1;
  for (const Axis& axis : std::span(axes_).first(rank_)) {
    elements *= static_cast<double>(axis.size);
    if (std::abs(axis.tensor) <= 2 * run) run = std::max(run, std::abs(axis.tensor) * axis.size);
  }
  const double run_bytes = static_cast<double>(run) * size_of(dtype);
  const double memory =
      size_of(dtype) * (1 / kBytesPerCycle + kRunStart / std::max(run_bytes, 32.0));

  const Transfer box = merged();
  const Axis& inner = box.axes_[0];
  const auto unit = std::ranges::find(box.axes_, 1, &Axis::tile);
  const auto width = static_cast<double>(unit == box.axes_.end() ? 1 : unit->size);
  const auto length = static_cast<double>(inner.size);
  double shuffling = 1.2;
  if (inner.tile == 1 && inner.tensor <= 2 && length >= 4) {
    shuffling = 0.05 * static_cast<double>(inner.tensor) + 3 / length;
  } else if (inner.tensor == 1 && width >= 4) {
    shuffling = 0.25 + 1 / width + 1 / length;
  }
  return kSetUp + elements * (memory + shuffling);
}

}  // namespace faltung::cpu
