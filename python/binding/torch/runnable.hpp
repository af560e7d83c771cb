// A Call, a NormCall or a DecodeCall, with all else that it takes to run it on PyTorch's tensors.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "api/call_cache.hpp"
#include "api/decode_call.hpp"
#include "api/norm_call.hpp"
#include "interface.hpp"

namespace faltung::python {

/// A norm's eps and momentum.
using Numbers = std::array<double, 2>;

struct Runnable {
  /// Whether the call should be prepared anew, for tensors on this device. See Call::is_stale.
  [[nodiscard]] bool is_stale(DLDevice device) const;

  /// Allocates the results and runs on PyTorch's current stream. The inputs are those that the call
  /// was made with, x first. Returns a tuple with None for each result that is not wanted. If the
  /// allocation or the run fails, it returns that RuntimeError instead.
  [[nodiscard]] nanobind::object run(std::span<const DLTensor> inputs,
                                     const Numbers& numbers) const;

  const TorchInterface* torch;
  std::variant<Call, NormCall, DecodeCall> call;
  int threads;
  nanobind::object allocate;             ///< Takes one of the blocks' tuples as its arguments.
  std::vector<nanobind::object> blocks;  ///< The results' and then the workspace's. None if unused.
  std::shared_ptr<Report::Tally> tally;
  std::string name;  ///< For profilers.
  /// Under Nsight, the functions that open and close a range there.
  std::optional<std::pair<nanobind::object, nanobind::object>> nvtx;
  /// While memory is short, so many calls are to go by a leaner plan.
  int calls_to_skip = 0;
};

}  // namespace faltung::python
