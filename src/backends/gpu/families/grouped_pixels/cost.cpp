#include "backends/gpu/families/grouped_pixels/cost.hpp"

#include <algorithm>
#include <numeric>

#include "backends/gpu/codegen/split_k.hpp"
#include "backends/gpu/families/grouped_pixels/layer.hpp"

namespace faltung::gpu::grouped_pixels {
namespace {

using kernels::kChunkBytes;
using kernels::kOctet;

constexpr WorkloadCosts kCosts{
#include "backends/gpu/families/grouped_pixels/hopper_costs.inc"
};

constexpr int kSpareRegisters = 30;
constexpr int kCursorRegisters = 8;

int registers(const Config& c) {
  const int depth = c.axes[0].kernel;
  const int cursors = c.tma ? 0 : 1 + int{c.has_product()} + int{c.has_gradient()};
  int kept =
      kSpareRegisters + kCursorRegisters * cursors + weight_registers(c) + gradient_registers(c);
  int passing = 0;  // The two workers take turns with these.
  if (c.has_product()) {
    const int slice = 4 * c.product_tiles() * c.product_octets();
    kept += 2 * c.product_octets() + c.product_tiles() + (depth - 1) * slice;
    passing = slice;
  }
  if (c.has_gradient()) {
    kept += c.gradient_pairs() + (c.sums_bias ? c.vector : 0) +
            c.gradient_tiles() * (1 + 2 * (depth - 1) * c.target_octets());
    passing = std::max(passing, 2 * c.target_octets());
  }
  return kept + passing;
}

/// Adds what one warp does as the block's threads go through a box.
void count_sweep(const Config& c, const kernels::PixelBox& box, Workload& step) {
  const kernels::BoxThreads threads = c.threads_of(box);
  step.copying_instructions +=
      c.axes[0].kernel > 1 ? 20 + 5.0 * threads.rounds(box) : 60 + 10.0 * threads.rounds(box);
  step.shared_cycles +=
      (1 + c.vector / 2.0) * box.rows * box.columns * threads.vectors / c.threads();
}

void count_copies(const Config& c, const kernels::PixelBox& box, Workload& step) {
  if (!c.tma) return count_sweep(c, box, step);
  step.copying_instructions += 20;
  // Into pixels that are not swizzled, the TMA moves only a chunk at a time.
  const double bytes_per_cycle = box.is_swizzled() ? kCacheLineBytes : kChunkBytes;
  step.shared_cycles += box.moved_bytes() / bytes_per_cycle * kWarp / c.threads();
}

/// Adds the loads of a tile's terms, and their products with so many octets.
void count_products(const Config& c, double loads, int octets, Workload& step) {
  const double products = loads * c.axes[0].kernel * octets;
  step.matrix_products += products;
  step.instructions += (c.source().is_swizzled() ? 5 : 2) * loads + products;
  // Positions that lie an even number of pixels apart share banks.
  step.shared_cycles += 4 * loads * std::gcd(c.axes[2].stride, kOctet) *
                        (c.axes[2].box % kOctet == 0 || c.slice_taps() == 1 ? 1 : 1.3);
}

double bytes_of(const Problem& problem, Operand operand) {
  return static_cast<double>(view(problem, operand).elements() * size_of(problem.dtype));
}

}  // namespace

int weight_registers(const Config& c) {
  return c.has_product() ? c.axes[0].kernel * c.product_octets() * c.terms() : 0;
}

int gradient_registers(const Config& c) {
  return c.has_gradient() ? 4 * c.axes[0].kernel * c.target_octets() * c.gradient_pairs() : 0;
}

Workload count_step(const Config& c) {
  Workload step{.costs = &kCosts,
                .threads = c.threads(),
                .shared_bytes = c.shared_bytes(),
                .resident_threads = resident_threads(registers(c)),
                .waits = 1.0 / (c.stages - (c.tma ? 0.5 : 1)),
                .loaded_bytes = 1.0 * kWarp * c.stage_bytes() / c.threads(),
                .fixed_instructions = 150};
  const double weights = 1.0 * c.filters() * c.filter_size() / c.threads();
  count_copies(c, c.source(), step);
  if (c.has_product()) {
    count_copies(c, c.target(), step);
    count_products(c, c.product_tiles() * c.terms() / 2.0, c.product_octets(), step);
    step.instructions += 8.0 * c.product_tiles() * c.product_octets();
    step.shared_cycles += 2.0 * c.product_tiles() * c.product_octets();
    step.fixed_instructions += 4 * weights + 6 * weight_registers(c);
  }
  if (c.has_gradient()) {
    count_copies(c, c.target(), step);
    count_products(c, c.gradient_tiles() * c.gradient_pairs(), c.target_octets(), step);
    step.shared_cycles += 2.0 * c.gradient_tiles() * c.target_octets();
    step.fixed_instructions +=
        6 * weights + 4.0 * gradient_registers(c) * c.warps / c.gradient_parts;
  }
  if (c.sums_bias) count_sweep(c, c.reversed ? c.source() : c.target(), step);
  return step;
}

Traffic::Traffic(const Problem& problem)
    : all(bytes_moved(problem)),
      source(bytes_of(problem, is_reversed(problem) ? Operand::y : Operand::x)),
      target(bytes_of(problem, is_reversed(problem) ? Operand::x : Operand::y)),
      split(split_k_bytes(problem, 1)) {}

void Traffic::count(const Config& c, const kernels::GroupedPixelsArguments& arguments,
                    Workload& workload) const {
  const int64_t slabs = arguments.slabs.value;
  const auto steps = static_cast<double>(slabs * arguments.jobs * arguments.steps.value);
  const kernels::PixelBox box = c.source();
  workload.blocks = slabs * arguments.splits;
  workload.jobs =
      static_cast<double>(ceil_div(arguments.jobs, arguments.splits) * arguments.steps.value);
  workload.bytes = all;
  workload.written_bytes = c.has_product() ? target : 0;
  workload.reread_bytes = std::max(steps * box.pixels * box.chunks * kChunkBytes - source, 0.0);
  // A slab that is not all of a pixel moves in pieces, which may end within a sector.
  workload.runs = steps * (slabs > 1 ? box.pixels : box.rows);
  const int ends = 2 * (c.target().chunks * kOctet | arguments.target.channels);
  const bool splits_sectors = c.has_product() && slabs > 1 && ends % kSectorBytes != 0;
  workload.split_sectors = splits_sectors ? steps * c.target().pixels : 0;
  workload.partial_bytes = c.has_gradient() ? split * arguments.splits : 0;
}

}  // namespace faltung::gpu::grouped_pixels
