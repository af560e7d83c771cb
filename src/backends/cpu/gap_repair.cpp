// The repair after a pass on joined sequences, with a task for each channel.
#include "backends/cpu/gap_repair.hpp"

#include <cstring>

#include "backends/cpu/threads.hpp"
#include "backends/gap_repair.hpp"
#include "problem/scalars.hpp"

namespace faltung::cpu {
namespace {

template <class T>
struct Unaligned {
  static constexpr int64_t kSize = sizeof(T);

  static double load(const void* tensor, int64_t offset) {
    T element;
    std::memcpy(&element, static_cast<const std::byte*>(tensor) + offset * kSize, kSize);
    return static_cast<double>(element);
  }
  static void store(void* tensor, int64_t offset, double value) {
    const auto element = static_cast<T>(value);
    std::memcpy(static_cast<std::byte*>(tensor) + offset * kSize, &element, kSize);
  }
};

}  // namespace

Executable repairer_for(const GapRepair& repair, DType dtype) {
  return visit_dtype(dtype, [&]<class T>(T) {
    return Executable{[repair](const Operands& operands, std::byte*, const Context& context) {
      share_tasks(repair.groups * repair.in_channels, context, [&](Tasks& tasks) {
        while (const auto channel = tasks.next()) {
          const ChannelRepair<Unaligned<T>> share(
              repair, {operands.x, operands.w, operands.y, operands.residual, operands.segments},
              *channel, /*lane=*/0, /*lanes=*/1);
          share.run(std::identity());
        }
      });
    }};
  });
}

}  // namespace faltung::cpu
