// A large new tensor comes straight from the operating system, and costs a fault for each page
// that is first written. With small pages that can take longer than the convolution.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

#include "support/integers.hpp"

namespace faltung::python {

/// Only advice, which the system is free to ignore.
inline void prefer_huge_pages(std::intptr_t address, int64_t bytes) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const int64_t begin = round_up(address, page);
  const int64_t length = (address + bytes - begin) / page * page;
  if (length > 0) madvise(reinterpret_cast<void*>(begin), length, MADV_HUGEPAGE);
}

}  // namespace faltung::python
