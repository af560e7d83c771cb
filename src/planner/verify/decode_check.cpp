#include "planner/verify/decode_check.hpp"

#include "planner/testbed.hpp"
#include "problem/accuracy.hpp"
#include "support/log.hpp"
#include "support/text.hpp"

namespace faltung {
namespace {

/// y, and then the state, after a step on seeded random values.
std::vector<double> results_on(Device device, DType dtype, const Context& context) {
  constexpr int64_t kChannels = 200;
  constexpr int64_t kLength = 4;  // Of x, the filter and the state alike.
  constexpr Decode::Strides kDense{kChannels * kLength, kLength, 1};
  constexpr Decode kStep{2,      kChannels, kLength, kLength, 2, kLength,
                         kDense, kDense,    kDense,  kDense,  1, true};
  const auto tensor = [&](std::uint64_t seed) {
    return ScratchTensor({{1, 1, 1, 1, 2 * kDense.outer}, {0, 0, 0, 0, 1}}, dtype,
                         Layout::kFullAlignment, seed, device, context);
  };
  const ScratchTensor x = tensor(0);
  const ScratchTensor w = tensor(1);
  const ScratchTensor state = tensor(2);
  const ScratchTensor y = tensor(3);
  backend_of(device).build_decode(kStep, dtype)(
      {.x = x.data(), .w = w.data(), .bias = x.data(), .state = state.data(), .y = y.data()},
      context);
  std::vector<double> results = y.read(0, y.extent());
  std::ranges::copy(state.read(0, state.extent()), std::back_inserter(results));
  return results;
}

}  // namespace

void check_decoding_kernel(DType dtype, Device device, const Context& context) {
  if (backend_of(device).is_tested()) return;
  backend_of(device).outside_capture(context, [&](const Context& outside) {
    const double error =
        relative_error(results_on(device, dtype, outside), results_on(Device::cpu(), dtype, {}));
    if (error <= kBoundsApart * error_bound(dtype, {})) return;
    const std::string message =
        concat("the decoding kernel is off the CPU's by ", error, " on ", to_string(device));
    warn_once("the decoding kernel", message);
    throw UnsupportedError(message);
  });
}

}  // namespace faltung
