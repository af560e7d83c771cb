#include "problem/random.hpp"

#include <cstring>
#include <random>

#include "problem/scalars.hpp"

namespace faltung {

std::vector<std::byte> random_elements(DType dtype, std::size_t count, std::uint64_t seed) {
  std::vector<std::byte> bytes(count * size_of(dtype));
  std::mt19937_64 engine(seed);
  visit_dtype(dtype, [&]<class T>(T) {
    for (std::size_t i = 0; i < count; ++i) {
      const auto value = static_cast<T>(static_cast<double>(engine() >> 11) * 0x1p-52 - 1);
      std::memcpy(&bytes[i * sizeof(T)], &value, sizeof(T));
    }
  });
  return bytes;
}

}  // namespace faltung
