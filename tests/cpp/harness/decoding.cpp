#include "harness/decoding.hpp"

#include <gtest/gtest.h>

#include "api/decode_call.hpp"
#include "harness/guarded.hpp"

namespace faltung::testing {
namespace {

constexpr int64_t kBatch = 3;
constexpr int64_t kChannels = 21;
constexpr int64_t kTaps = 4;

/// A dense tensor on the device, whose values are a function of their index.
struct Filled {
  template <class Value>
  Filled(const Dims& sizes, DType dtype, Device device, const Value& value)
      : count(dense_strides(sizes)[0] * sizes[0]),
        memory({{1, 1, 1, 1, count}, {0, 0, 0, 0, 1}}, dtype, Layout::kFullAlignment, device),
        tensor{memory.data(), dtype, device, sizes, dense_strides(sizes)} {
    std::vector<double> values(count);
    for (int64_t i = 0; i < count; ++i) values[i] = static_cast<double>(value(i));
    memory.write(values);
  }

  int64_t count;
  Guarded memory;
  Tensor tensor;
};

/// For a channel of a sample. Small whole numbers keep every sum exact.
int64_t input(int64_t line, int64_t position) {
  return position < 0 ? 0 : (line * 5 + position * position) % 7 - 3;
}
int64_t weight(int64_t index) { return index % 5 - 2; }

void check_one_kind(Device device, DType dtype, int64_t held, bool is_ring, bool is_indexed) {
  const Filled w({kChannels, kTaps}, dtype, device, weight);
  const Filled bias({kChannels}, dtype, device, weight);
  const Filled rows({kBatch}, DType::i32, device,
                    [](int64_t i) { return std::array{4, -1, 0}.at(i); });
  Filled state({is_indexed ? 5 : kBatch, kChannels, held}, dtype, device,
               [](int64_t) { return 0; });
  int64_t done = 0;
  for (const int64_t length : {1, 1, 2, 7, 1}) {
    const Dims sizes{kBatch, kChannels, length};
    const Filled x(sizes, dtype, device,
                   [&](int64_t i) { return input(i / length, done + i % length); });
    const Filled counts({kBatch}, DType::i32, device, [&](int64_t i) { return done + 2 * i; });
    Filled y(sizes, dtype, device, [](int64_t) { return 99; });
    NamedTensors tensors{{"x", x.tensor},
                         {"conv_state", state.tensor},
                         {"weight", w.tensor},
                         {"bias", bias.tensor},
                         {"y", y.tensor}};
    if (is_ring) tensors.emplace_back("cache_seqlens", counts.tensor);
    if (is_indexed) tensors.emplace_back("conv_state_indices", rows.tensor);
    std::vector<void*> addresses;
    for (const auto& [name, tensor] : tensors) addresses.push_back(tensor.data);
    DecodeCall(tensors, /*silu=*/false).run(addresses, {});

    std::vector<double> expected;
    for (int64_t i = 0; i < y.count; ++i) {
      const int64_t line = i / length;
      int64_t sum = weight(line % kChannels);
      for (int64_t k = 0; k < kTaps; ++k) {
        sum +=
            weight(line % kChannels * kTaps + k) * input(line, done + i % length + k + 1 - kTaps);
      }
      expected.push_back(is_indexed && line / kChannels == 1 ? 0 : static_cast<double>(sum));
    }
    ASSERT_EQ(y.memory.read(), expected) << "after " << done << " positions";
    state.memory.read();
    ASSERT_TRUE(y.memory.intact() && state.memory.intact());
    done += length;
  }
}

}  // namespace

void check_decoding(Device device) {
  for (int kind = 0; kind < 8; ++kind) {
    SCOPED_TRACE(kind);
    const DType dtype = kind % 3 == 0 ? DType::f32 : DType::bf16;
    check_one_kind(device, dtype, kind < 4 ? kTaps - 1 : kTaps + 1, (kind & 1) != 0,
                   (kind & 2) != 0);
  }
}

}  // namespace faltung::testing
