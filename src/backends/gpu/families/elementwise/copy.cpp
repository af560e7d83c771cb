// Copies between layouts: a tiled transpose between the two dense orders, else element by element.
#include "backends/gpu/families/elementwise/copy.hpp"

#include <algorithm>
#include <bit>
#include <optional>

#include "backends/gpu/codegen/literal.hpp"
#include "backends/gpu/families/elementwise/walk.hpp"
#include "support/text.hpp"

namespace faltung::gpu::kernels {

FALTUNG_LITERAL(TransposeTile, rows, columns, read_run, write_run, pitch, threads)

}  // namespace faltung::gpu::kernels

namespace faltung::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kTileBytes = 16 << 10;
constexpr int64_t kTileSide = 64;

/// The matrix that is read, if the walk is a batch of dense transposes.
std::optional<kernels::TransposeArguments> as_transpose(const kernels::Walk& walk) {
  const kernels::Long rows = walk.sizes[4];
  const kernels::Long columns = walk.sizes[3];
  const bool batch_is_dense =
      walk.sizes[2] == 1 || (walk.from[2] == rows * columns && walk.to[2] == rows * columns);
  if (walk.sizes[1] != 1 || !batch_is_dense || walk.from[4] != columns || walk.from[3] != 1 ||
      walk.to[4] != 1 || walk.to[3] != rows) {
    return std::nullopt;
  }
  return kernels::TransposeArguments{rows, columns};
}

/// A side of the tile: all of a short extent, and an even share of a long one.
int64_t tile_side(int64_t extent, int64_t most) {
  const int64_t side = ceil_div(extent, ceil_div(extent, most));
  return side == extent ? side : round_up(side, 16);
}

Launch transpose_launch(const Copy& copy, kernels::TransposeArguments matrix, int64_t count) {
  const int size = size_of(copy.dtype);
  const int read_run = dividing_power_of_two(matrix.columns, copy.from.alignment / size);
  const int write_run = dividing_power_of_two(matrix.rows, copy.to.alignment / size);

  // The shorter side of the matrix sets the tile's shape, so that other image sizes share it.
  const int64_t elements = std::min(kTileBytes / size, 16 * kThreads * read_run);
  const int64_t narrow = tile_side(std::min(matrix.rows, matrix.columns), kTileSide);
  const auto wide = static_cast<int64_t>(
      std::min(std::bit_floor(static_cast<std::uint64_t>(elements / narrow)),
               std::bit_ceil(static_cast<std::uint64_t>(std::max(matrix.rows, matrix.columns)))));
  const int64_t rows = matrix.rows <= matrix.columns ? narrow : wide;
  const int64_t columns = matrix.rows <= matrix.columns ? wide : narrow;
  // An odd number of words in a row spreads a column over all banks.
  const int64_t pitch = size == 2 ? (ceil_div(columns, 2) | 1) * 2 : columns | 1;

  const std::string tile =
      literal(kernels::TransposeTile{static_cast<int>(rows), static_cast<int>(columns), read_run,
                                     write_run, static_cast<int>(pitch), kThreads});
  return {.source = instantiate({"families/elementwise/transpose.cuh", "transpose",
                                 "TransposeArguments", copy.dtype, tile}),
          .blocks = count / (matrix.rows * matrix.columns) * ceil_div(matrix.rows, rows) *
                    ceil_div(matrix.columns, columns),
          .threads = kThreads,
          .shared_bytes = static_cast<int>(rows * pitch * size),
          .arguments = as_bytes(matrix)};
}

/// One thread for each step of a walk.
Program walk_program(const Walker& walker, std::string_view kernel, const std::string& config,
                     DType dtype) {
  return {.launches = {{.source = instantiate(
                            {"families/elementwise/kernel.cuh", kernel, "Walk", dtype, config}),
                        .blocks = ceil_div(walker.walk().count, kThreads),
                        .threads = kThreads,
                        .arguments = as_bytes(walker.walk())}}};
}

}  // namespace

Program copy_program(const Copy& copy) {
  Walker walker({copy.sizes, strides_of(copy.from)}, strides_of(copy.to), &kernels::Walk::to);
  const int64_t count = walker.walk().count;
  const bool aligned = std::min(copy.from.alignment, copy.to.alignment) >= size_of(copy.dtype);
  if (!aligned) return walk_program(walker, "copy_bytes", walker.config(), copy.dtype);
  // Weights are many small matrices, for which a tile each would be wasted.
  if (const auto matrix = as_transpose(walker.walk());
      matrix && !copy.accumulate && matrix->rows * matrix->columns >= 4LL * kThreads) {
    return {.launches = {transpose_launch(copy, *matrix, count)}};
  }
  const int run = walker.walk().from[4] == 1
                      ? walker.longest_run(&kernels::Walk::to, copy.dtype, copy.to.alignment)
                      : 1;
  const int piece =
      std::min(walker.longest_run(&kernels::Walk::from, copy.dtype, copy.from.alignment), run);
  walker.take_runs(run);
  return walk_program(
      walker, "copy",
      concat(walker.config(), ", ", run, ", ", piece, ", ", std::boolalpha, copy.accumulate),
      copy.dtype);
}

Program gather_program(const Gather& gather) {
  kernels::GatherArguments arguments{.map = gather.map,
                                     .x = device_strides(gather.x),
                                     .history = device_strides(gather.history),
                                     .y = device_strides(gather.y),
                                     .count = View{gather.sizes}.elements(),
                                     .axis = gather.axis - 2,
                                     .channels_last = gather.y.channel == 1};
  if (arguments.count == 0) return {};
  std::ranges::copy(gather.sizes, std::begin(arguments.sizes));
  const int size = size_of(gather.dtype);
  const bool aligned =
      std::min({gather.x.alignment, gather.history.alignment, gather.y.alignment}) >= size;
  return {.launches = {
              {.source = instantiate({"families/elementwise/kernel.cuh", "gather",
                                      "GatherArguments", gather.dtype, concat(aligned ? size : 1)}),
               .blocks = ceil_div(arguments.count, kThreads),
               .threads = kThreads,
               .arguments = as_bytes(arguments)}}};
}

}  // namespace faltung::gpu
