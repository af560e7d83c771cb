#include "api/call_cache.hpp"

#include <algorithm>
#include <bit>

#include "problem/shape.hpp"

namespace faltung {
namespace {

/// The bindings stop compiling when a struct gains a field that would be left out here.
void add_to(Signature& signature, const ConvOptions& options, const Policy& policy) {
  const auto& [stride, padding, dilation, groups, transposed, output_padding, accumulate, modes,
               activation, prologue] = options;
  const auto& [search, deterministic, math, max_workspace, vendor, solvers, borrow] = policy;
  const auto& [tf32, transforms] = math;
  for (const auto* list : {&stride, &dilation, &output_padding}) signature.add(list->values);
  signature.add(padding.values.size(), modes.values.size(), groups, transposed, accumulate,
                static_cast<int>(search), deterministic, tf32, transforms, max_workspace, vendor,
                borrow);
  for (const auto& [rule, before, after] : padding.values)
    signature.add(static_cast<int>(rule), before, after);
  for (const PaddingMode mode : modes.values) signature.add(static_cast<int>(mode));
  for (const auto& [kind, slope] : {activation, prologue})
    signature.add(static_cast<int>(kind), std::bit_cast<int64_t>(slope));
  signature.add(solvers);
}

std::shared_ptr<const Call> call_for(Operation operation, const NamedTensors& tensors,
                                     const ConvOptions& options, const Execution& execution) {
  const auto make = [&] {
    return std::make_shared<const Call>(operation, tensors, options, execution);
  };
  // A caller's own planner may be gone by the next call, so only it keeps its plans.
  if (execution.planner != nullptr) return make();

  Signature signature;
  signature.add(static_cast<int>(operation), Planner::global().generation(),
                execution.context.threads);
  add_to(signature, options, execution.policy);
  for (const auto& [name, tensor] : tensors) {
    signature.add(name);
    signature.add(tensor);
  }
  auto& cache =
      made_once([] { return CallCache<std::shared_ptr<const Call>>(Planner::kDefaultCapacity); });
  std::shared_ptr<const Call> call = cache.find(signature.bytes).value_or(nullptr);
  if (!call || call->is_stale([&] { return execution.context.stream; })) {
    call = make();
    cache.assign(signature.bytes, call);
  }
  return call;
}

}  // namespace

void Signature::add(std::string_view text) {
  add(text.size());
  bytes += text;
}

void Signature::add(std::span<const int64_t> list) {
  add(std::string_view{reinterpret_cast<const char*>(list.data()), list.size_bytes()});
}

void Signature::add(const Tensor& tensor) {
  const auto& [data, dtype, device, sizes, strides] = tensor;
  add(alignment_of(data), static_cast<int>(dtype), static_cast<int>(device.kind), device.index);
  add(sizes);
  add(strides);
}

std::shared_ptr<Report::Tally> Report::tally_for(const std::vector<Row>& rows) {
  const std::scoped_lock lock(mutex_);
  const auto known = std::ranges::find(tallies_, rows, &Tally::rows);
  if (known != tallies_.end()) return *known;
  const auto is_held = [](const auto& tally) { return tally.use_count() > 1; };
  const auto oldest = std::ranges::find_if_not(tallies_, is_held);
  if (tallies_.size() >= capacity_ && oldest != tallies_.end()) tallies_.erase(oldest);
  return tallies_.emplace_back(new Tally{rows});
}

std::vector<std::shared_ptr<Report::Tally>> Report::tallies() const {
  const std::scoped_lock lock(mutex_);
  return tallies_;
}

void run_once(Operation operation, const NamedTensors& tensors, const ConvOptions& options,
              const Execution& execution) {
  const std::shared_ptr<const Call> call = call_for(operation, tensors, options, execution);
  std::vector<void*> addresses(tensors.size());
  std::ranges::transform(tensors, addresses.begin(),
                         [](const auto& each) { return each.second.data; });
  call->check(addresses);
  call->run(addresses, execution.context);
}

}  // namespace faltung
