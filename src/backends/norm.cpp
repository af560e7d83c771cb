#include "backends/norm.hpp"

#include "faltung/error.hpp"

namespace faltung {

NormWorkspace::NormWorkspace(const Norm& norm, int64_t parts, int sum_size)
    : layout{.channels = norm.channels,
             .group_size = norm.group_size,
             .sets = norm.sets(),
             .set_size = norm.set_size(),
             .parts = has_given_partials(norm) ? 1 : parts,
             .statistics = norm.statistics,
             .narrow = norm.narrow,
             .channels_per_mean = norm.group_size},
      partials_offset(norm.trains() ? round_up(2 * norm.sets() * sum_size, 256) : 0) {
  const int64_t partials = norm.slices() * layout.parts * norm.channels;
  if (partials > INT32_MAX) throw UnsupportedError("the norm has too many sets");
  bytes =
      partials_offset + (has_partials(norm) ? (norm.backward ? 2 : 3) * partials * sum_size : 0);
}

}  // namespace faltung
