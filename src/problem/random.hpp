#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "faltung/tensor.hpp"

namespace faltung {

/// `count` seeded values of `dtype`, uniform in [-1, 1), as bytes.
std::vector<std::byte> random_elements(DType dtype, std::size_t count, std::uint64_t seed);

}  // namespace faltung
