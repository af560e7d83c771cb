#pragma once

#include <initializer_list>
#include <limits>
#include <set>

#include "support/integers.hpp"

namespace faltung::gpu {

/// The sizes of even shares of `extent` that are at most each of `limits`. Limits that are not
/// positive, or are above `most`, are passed over.
inline std::set<int> even_sizes(int64_t extent, std::initializer_list<int> limits,
                                int most = std::numeric_limits<int>::max()) {
  std::set<int> shares;
  for (const int limit : limits) {
    if (limit < 1 || limit > most) continue;
    shares.insert(static_cast<int>(ceil_div(extent, ceil_div(extent, limit))));
  }
  return shares;
}

}  // namespace faltung::gpu
