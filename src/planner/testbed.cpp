#include "planner/testbed.hpp"

#include <algorithm>
#include <cstring>

#include "problem/random.hpp"
#include "problem/scalars.hpp"
#include "support/stopwatch.hpp"

namespace faltung {
namespace {

constexpr int kMeasurements = 3;
/// Short plans are repeated until a measurement takes this long, which hides the cost of the
/// stopwatch.
constexpr double kMeasurementSeconds = 300e-6;
constexpr double kMaxRepeats = 20;
/// A plan this much slower than the best so far is not tried again.
constexpr double kHopeless = 1.5;
/// The seconds for which an idle GPU may wait for a lone run, while a vendor's code is still cold.
constexpr double kLaunchDelay = 150e-6;
/// No further measurement starts once they have taken this long. Such runs are steady enough.
constexpr double kMaxSeconds = 0.25;
constexpr int64_t kSampleRuns = 8;
constexpr int64_t kSampleRunLength = 512;

std::vector<double> values_of(std::span<const std::byte> bytes, DType dtype) {
  return visit_any_dtype(dtype, [&]<class T>(T) {
    std::vector<T> elements(bytes.size() / sizeof(T));
    std::memcpy(static_cast<void*>(elements.data()), bytes.data(), bytes.size());
    return std::vector<double>(elements.begin(), elements.end());
  });
}

/// A caller who cannot count its sequences gives a segment for each position, and leaves most
/// empty.
std::vector<std::byte> even_offsets(int64_t segments, int64_t length) {
  const int64_t filled = std::min(segments, std::max<int64_t>(length / 256, 8));
  std::vector<std::int32_t> offsets(segments + 1);
  for (int64_t i = 0; i <= segments; ++i)
    offsets[i] = static_cast<std::int32_t>(length * std::min(i, filled) / filled);
  const auto bytes = std::as_bytes(std::span(offsets));
  return {bytes.begin(), bytes.end()};
}

/// Appends runs of values that are spread from the start of a tensor to its end.
void append_sample(const ScratchTensor& tensor, std::vector<double>& sample) {
  const int64_t length = std::min(tensor.extent(), kSampleRunLength);
  for (int64_t run = 0; run < kSampleRuns && length > 0; ++run) {
    const int64_t first = (tensor.extent() - length) * run / (kSampleRuns - 1);
    const std::vector<double> values = tensor.read(first, length);
    sample.insert(sample.end(), values.begin(), values.end());
  }
}

}  // namespace

ScratchTensor::ScratchTensor(const View& shape, DType dtype, int alignment, std::uint64_t seed,
                             Device device, const Context& context)
    : dtype_(dtype),
      backend_(backend_of(device)),
      context_(context),
      pattern_(random_elements(dtype, shape.elements() == 0 ? 1 : kPatternLength, seed)),
      pattern_values_(values_of(pattern_, dtype)),
      extent_(shape.elements() == 0 ? 0 : shape.max_offset() - shape.min_offset() + 1),
      below_first_(extent_ == 0 ? 0 : -shape.min_offset()),
      lead_(floor_mod(alignment - below_first_ * size_of(dtype), Layout::kFullAlignment)),
      buffer_(extent_ == 0 ? 0 : lead_ + extent_ * size_of(dtype), device, context) {
  reset();
}

ScratchTensor::ScratchTensor(int64_t segments, int64_t length, Device device,
                             const Context& context)
    : dtype_(DType::i32),
      backend_(backend_of(device)),
      context_(context),
      pattern_(even_offsets(segments, length)),
      pattern_values_(values_of(pattern_, dtype_)),
      extent_(segments + 1),
      below_first_(0),
      lead_(0),
      buffer_(pattern_.size(), device, context) {
  reset();
}

void* ScratchTensor::data() const {
  return extent_ == 0 ? nullptr : &buffer_.bytes()[lead_ + below_first_ * size_of(dtype_)];
}

void ScratchTensor::reset() const {
  if (extent_ > 0) backend_.fill_pattern(pattern_, buffer_.bytes().subspan(lead_), context_);
}

std::vector<double> ScratchTensor::read(int64_t first, int64_t count) const {
  if (count == 0) return {};
  std::vector<std::byte> bytes(count * size_of(dtype_));
  backend_.download(&buffer_.bytes()[lead_ + first * size_of(dtype_)], bytes.data(), bytes.size(),
                    context_);
  return values_of(bytes, dtype_);
}

Testbed::Testbed(const Problem& problem, Device device, const Context& context)
    : device_(device), context_(context) {
  for (const Operand operand : kOperands) {
    const int64_t length = problem.axes.at(sequence_axis(problem)).in;
    const ScratchTensor& added =
        operand == Operand::segments && problem.segments > 0
            ? tensors_.emplace_back(problem.segments, length, device, context)
            : tensors_.emplace_back(view(problem, operand), dtype_of(problem, operand),
                                    layout_of(problem, operand).alignment, tensors_.size(), device,
                                    context);
    member(operands_, operand) = added.data();
    if (is_written(problem, operand)) outputs_.push_back(&added);
  }
}

const ScratchTensor& Testbed::tensor(Operand operand) const {
  return tensors_[static_cast<std::size_t>(operand)];
}

void Testbed::run(const Plan& plan) const {
  for (const ScratchTensor* output : outputs_) output->reset();
  plan.run(operands_, Buffer(plan.workspace_size(), device_, context_).bytes(), context_);
}

Measurement Testbed::time(const Plan& plan, double time_to_beat) const {
  for (const ScratchTensor* output : outputs_) output->reset();
  const Buffer workspace(plan.workspace_size(), device_, context_);
  // The first run also warms caches, and lets a vendor load its code.
  Measurement best = time_runs(1, plan, workspace);
  for (const ScratchTensor* output : outputs_) append_sample(*output, best.sample);

  // A GPU's first run may include loading a vendor's code, so it alone never decides.
  const int fewest = device_.kind == Device::Kind::cpu ? 0 : 1;
  double spent = best.seconds;
  for (int i = 0; i < kMeasurements && (i < fewest || spent < kMaxSeconds); ++i) {
    const auto runs =
        static_cast<int>(std::clamp(kMeasurementSeconds / (best.seconds + 1e-9), 1.0, kMaxRepeats));
    const Measurement measurement = time_runs(runs, plan, workspace);
    spent += runs * measurement.seconds;
    best.seconds = std::min(best.seconds, measurement.seconds);
    best.host_seconds = std::min(best.host_seconds, measurement.host_seconds);
    if (best.seconds > kHopeless * time_to_beat + (runs == 1 ? kLaunchDelay : 0)) break;
  }
  return best;
}

Measurement Testbed::time_runs(int runs, const Plan& plan, const Buffer& workspace) const {
  const auto run = [&] { plan.run(operands_, workspace.bytes(), context_); };
  if (runs > 1) run();  // It keeps a GPU busy while the first of those that count is queued.
  double host_seconds = 0;
  const auto work = [&] {
    const Stopwatch stopwatch;
    for (int i = 0; i < runs; ++i) run();
    host_seconds = stopwatch.seconds();
  };
  const double seconds = backend_of(device_).time(work, context_);
  return {.seconds = seconds / runs, .host_seconds = host_seconds / runs};
}

}  // namespace faltung
