// A large new tensor comes straight from the operating system, and costs a fault for each page
// that is first written. With small pages that can take longer than the convolution.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <functional>
#include <numeric>
#include <span>

#include "support/integers.hpp"

namespace faltung::python {

/// Only advice, which the system is free to ignore.
inline void prefer_huge_pages(const void* data, std::span<const int64_t> sizes,
                              int64_t element_bytes) {
  constexpr int64_t kLeastBytes = 4 << 20;  // Anything less may not hold a whole huge page.
  const int64_t bytes =
      std::accumulate(sizes.begin(), sizes.end(), element_bytes, std::multiplies());
  if (bytes < kLeastBytes) return;
  const auto address = reinterpret_cast<std::intptr_t>(data);
  const int64_t page = sysconf(_SC_PAGESIZE);
  const int64_t begin = round_up(address, page);
  const int64_t length = (address + bytes - begin) / page * page;
  if (length <= 0) return;
#ifdef MADV_HUGEPAGE
  madvise(reinterpret_cast<void*>(begin), length, MADV_HUGEPAGE);
#endif
}

}  // namespace faltung::python
