// Running plans on scratch tensors, so that the caller's are never touched.
#pragma once

#include <cstdint>
#include <deque>
#include <limits>
#include <vector>

#include "backends/backend.hpp"
#include "faltung/planner.hpp"

namespace faltung {

/// One tensor with a given shape, dtype and alignment, and seeded random values.
class ScratchTensor {
 public:
  /// Throws OutOfMemoryError.
  ScratchTensor(const View& shape, DType dtype, int alignment, std::uint64_t seed, Device device,
                const Context& context);

  /// Offsets that cut so many positions into segments of about equal length, and empty ones.
  ScratchTensor(int64_t segments, int64_t length, Device device, const Context& context);

  /// The address of the first element, or null if there is none.
  [[nodiscard]] void* data() const;
  /// Writes the same random values again.
  void reset() const;
  /// The places from its lowest element to its highest, gaps included.
  [[nodiscard]] int64_t extent() const { return extent_; }
  /// The place of the element at this offset from the first.
  [[nodiscard]] int64_t place_of(int64_t offset) const { return below_first_ + offset; }
  /// What `reset` writes at this offset. It is known without asking the device.
  [[nodiscard]] double initial(int64_t offset) const {
    return pattern_values_[static_cast<std::size_t>(place_of(offset)) % pattern_values_.size()];
  }
  /// The values in `count` of those places, from the `first`.
  [[nodiscard]] std::vector<double> read(int64_t first, int64_t count) const;

 private:
  /// A prime, so that the repeats of the random pattern do not line up with rows.
  static constexpr std::size_t kPatternLength = 16381;

  DType dtype_;
  Backend& backend_;
  Context context_;
  std::vector<std::byte> pattern_;
  std::vector<double> pattern_values_;
  int64_t extent_;
  int64_t below_first_;  // Places, where strides are negative.
  int64_t lead_;         // Bytes before the lowest element, which give the first its alignment.
  Buffer buffer_;
};

struct Measurement {
  double seconds = 0;          ///< For one run.
  std::vector<double> sample;  ///< Of the outputs, from the same places for every plan.
  double host_seconds = 0;     ///< Until the call returns, which on a GPU is before the run ends.
};

/// Random operands with a problem's strides and alignment, and a stopwatch.
class Testbed {
 public:
  /// Throws OutOfMemoryError.
  Testbed(const Problem& problem, Device device, const Context& context);

  [[nodiscard]] const ScratchTensor& tensor(Operand operand) const;

  /// Runs a plan once, on outputs that are reset first. This and `time` throw OutOfMemoryError if
  /// there is no room for its workspace.
  void run(const Plan& plan) const;
  /// The least time of a few measurements, or of fewer if they are long or the plan is clearly
  /// slower than `time_to_beat`.
  [[nodiscard]] Measurement time(
      const Plan& plan, double time_to_beat = std::numeric_limits<double>::infinity()) const;

 private:
  [[nodiscard]] Measurement time_runs(int runs, const Plan& plan, const Buffer& workspace) const;

  Device device_;
  Context context_;
  std::deque<ScratchTensor> tensors_;  // In the order of kOperands.
  std::vector<const ScratchTensor*> outputs_;
  Operands operands_;
};

}  // namespace faltung
