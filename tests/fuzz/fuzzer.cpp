#include "fuzzer.hpp"

#include <cstddef>

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer looks for this name.
extern "C" int LLVMFuzzerTestOneInput(const char* bytes, std::size_t size) {
  faltung::testing::fuzz({bytes, size});
  return 0;
}
