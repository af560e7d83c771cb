// What the planner and the adapters need from a device, apart from its solvers.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>

#include "backends/norm.hpp"
#include "backends/sequence_map.hpp"
#include "faltung/solver.hpp"
#include "problem/decode.hpp"
#include "problem/shape.hpp"

namespace faltung {

/// A copy of one operand between two layouts. The two sides share no element.
struct Copy {
  DType dtype = DType::f32;
  View::Extents sizes{};
  Layout from;
  Layout to;
  bool accumulate =
      false;  ///< Add to what is there. Both sides are then aligned to their elements.
};

using CopyFunction = std::function<void(const void* from, void* to, const Context&)>;

/// A copy that moves the positions of sequences. Its Executable reads the operands x, history and
/// segments, and writes y. The addresses need not be aligned to their elements.
struct Gather {
  DType dtype = DType::f32;
  View::Extents sizes{};  ///< Of y.
  int axis = 2;           ///< Along which the sequences lie, among a View's five.
  SequenceMap map;
  Layout x, history, y;
};

struct GapRepair;

using DecodeFunction = std::function<void(const DecodePointers&, const Context&)>;

/// One device. As an Allocator it serves callers that bring none.
class Backend : public Allocator {
 public:
  /// The hardware that a call in this context runs on, such as "NVIDIA H100 80GB HBM3".
  [[nodiscard]] virtual std::string description(const Context&) const = 0;
  /// A rough rate for cost estimates, in bytes a second. Not measured, so the same on every run.
  [[nodiscard]] virtual double bandwidth() const = 0;
  /// False if faltung's tests have not run on such hardware. Each new plan is then checked.
  [[nodiscard]] virtual bool is_tested() const { return true; }

  /// Copies between the host and the device, after the work queued on the stream, and waits.
  virtual void upload(const void* host, void* device, std::size_t bytes, const Context&) = 0;
  virtual void download(const void* device, void* host, std::size_t bytes, const Context&) = 0;
  /// Fills device memory with repeats of a block of host memory.
  virtual void fill_pattern(std::span<const std::byte> block, std::span<std::byte> device,
                            const Context&) = 0;
  [[nodiscard]] virtual CopyFunction build_copy(const Copy& copy) = 0;
  /// These four throw UnsupportedError where the device lacks the kernel.
  [[nodiscard]] virtual Executable build_gather(const Gather& gather) = 0;
  /// It takes the joined x and y, w and the segments, and as its residual what the pass added to.
  [[nodiscard]] virtual Executable build_gap_repair(const GapRepair& repair, DType dtype) = 0;
  [[nodiscard]] virtual DecodeFunction build_decode(const Decode& decode, DType dtype) = 0;
  [[nodiscard]] virtual NormCandidate offer_norm(const Norm& norm) = 0;

  /// Whether the stream is being captured into a graph.
  [[nodiscard]] virtual bool is_capturing(const Context&) const { return false; }
  /// Calls `work` with a context in which plans really run: this one, or during a capture one with
  /// a new stream and the device's own memory.
  virtual void outside_capture(const Context& context,
                               const std::function<void(const Context&)>& work) {
    work(context);
  }
  /// The seconds that the device spends on what `work` runs or queues.
  virtual double time(const std::function<void()>& work, const Context&) = 0;
};

/// Throws Error, with the reason, if the device cannot be used.
Backend& backend_of(Device device);

/// A block of device memory from the context's allocator.
class Buffer {
 public:
  /// Throws OutOfMemoryError.
  Buffer(std::size_t bytes, Device device, const Context& context);
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }

 private:
  Allocator& allocator_;
  Device device_;
  void* stream_;
  std::span<std::byte> bytes_;
};

}  // namespace faltung
