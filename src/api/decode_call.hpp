// One step of decoding on a framework's tensors, as Call is one of a convolution.
#pragma once

#include "api/call.hpp"
#include "backends/backend.hpp"

namespace faltung {

/// It is immutable, and runs on any addresses that overlap nothing.
class DecodeCall {
 public:
  /// The tensors have the names of the causal-conv1d package, and the last is written:
  ///
  ///   x (batch, channels[, length]), conv_state (rows, channels, held), weight (channels, taps),
  ///   bias, cache_seqlens (batch), conv_state_indices (batch), y (as x)
  ///
  /// x has elements. Throws ArgumentError or UnsupportedError.
  DecodeCall(const NamedTensors& tensors, bool silu, const Context& context = {});

  [[nodiscard]] static std::size_t workspace_size() { return 0; }
  /// On the CPU it first checks the indices.
  void run(Call::Addresses addresses, const Context& context) const;

 private:
  Decode decode_{};
  Device device_;
  std::vector<void* DecodePointers::*> roles_;  // For each tensor.
  DecodeFunction run_;
};

}  // namespace faltung
