#include "shim.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "backends/backend.hpp"
#include "faltung/cache.hpp"
#include "huge_pages.hpp"
#include "interpreter.hpp"
#include "jax/handler.hpp"
#include "planner/offers/build.hpp"
#include "planner/offers/offers.hpp"
#include "pools.hpp"
#include "problem/shape.hpp"
#include "support/disk_cache.hpp"
#include "support/log.hpp"
#include "support/text.hpp"

namespace faltung::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

/// Fewer calls than this say nothing about a model.
constexpr int64_t kFewestToWarnOf = 8;
constexpr std::uintmax_t kCodeLimit = 1 << 26;

/// For faltung/paddle/kernels.cpp. False leaves the call to Paddle.
///
/// It keeps clear of OpenMP. Paddle brings Intel's, a conda environment has LLVM's, and whichever
/// of the two was loaded second crashes when it is used.
bool handle_paddle_call(const char* description, void* const* addresses, std::size_t count) {
  return !Shim::of_paddle().run(description, Device::cpu(), {addresses, count},
                                {.pool = &own_pool()});
}

/// Throws UnsupportedError, with every solver's reason, unless one of them takes the problem.
void require_offer(const PlanKey& key) {
  static const auto* const solvers = new std::vector(default_solvers());
  std::vector<Explanation> offers;
  for (const bool in_haste : {true, false}) {
    offers = gather_offers(*solvers, key.problem, key.device, key.policy, {.in_haste = in_haste});
    if (!ranked(offers).empty()) return;
  }
  refuse(key, offers);
}

/// Shared libraries that were compiled for a framework.
DiskCache& code_cache() {
  return made_once([] {
    const std::filesystem::path folder = cache_folder();
    return DiskCache(folder.empty() ? folder : folder / "shims", kCodeLimit,
                     DiskCache::Contents::code);
  });
}

/// The checksum goes behind the code, where a loader does not look.
nb::bytes cached_code(const std::string& key, const nb::typed<nb::callable, nb::bytes()>& compile) {
  const std::string name = digest(key);
  std::string file = code_cache().read(name).value_or("");
  const std::string code = file.substr(0, file.size() - name.size());
  if (file != code + digest(name + code)) {
    const auto compiled = nb::cast<nb::bytes>(compile());
    file.assign(compiled.c_str(), compiled.size());
    file += digest(name + file);
    code_cache().write(name, file);
  }
  return nb::bytes(file.data(), file.size());
}

}  // namespace

Shim& Shim::of_jax() {
  return made_once([] { return Shim("jax"); });
}

Shim& Shim::of_paddle() {
  return made_once([] { return Shim("paddle"); });
}

Shim::Refusal Shim::plan(std::string_view description, const Context& context) {
  const std::shared_ptr<const Prepared> prepared = prepare(description, Device::cpu(), {}, context);
  if (!prepared->call) return count_as_left(*prepared->tally);
  ++seen_;
  return std::nullopt;
}

Shim::Refusal Shim::check(std::string_view description, Device device) {
  const auto [operation, tensors, options, policy, threads, summary] =
      parse_description(description, device);
  try {
    backend_of(device);  // If the device cannot be used, this gives the reason just once.
    for (const Step& step : lower(operation, tensors, options)) {
      require_offer(PlanKey::of(step.problem, device, policy, threads));
    }
  } catch (const Error& error) {
    return count_as_left(*tally_after(summary, error));
  }
  ++seen_;
  return std::nullopt;
}

Shim::Refusal Shim::run(std::string_view description, Device device, Call::Addresses addresses,
                        Context context) {
  const std::shared_ptr<const Prepared> prepared =
      prepared_for(description, device, addresses, context);
  if (!prepared->call) return count_as_left(*prepared->tally);
  context.threads = prepared->description.threads;
  for (std::size_t i = 0; device == Device::cpu() && i < addresses.size(); ++i) {
    const auto& [name, tensor] = prepared->description.tensors[i];
    if (name == "y" || name == "dx" || name == "dw" || name == "ddy") {
      prefer_huge_pages(addresses[i], tensor.sizes, size_of(tensor.dtype));
    }
  }
  try {
    prepared->call->run(addresses, context);
  } catch (const Error& error) {
    return count_as_left(*tally_after(prepared->description.summary, error));
  }
  ++seen_;
  ++prepared->tally->calls;
  return std::nullopt;
}

void Shim::leave(const std::string& summary, const std::string& reason) {
  count_as_left(*report_.tally_for({{summary, framework_, reason}}));
}

void Shim::reset_counts() {
  for (const auto& tally : report_.tallies()) tally->calls = 0;
  seen_ = left_ = 0;
}

std::shared_ptr<const Shim::Prepared> Shim::prepared_for(std::string_view description,
                                                         Device device, Call::Addresses addresses,
                                                         const Context& context) {
  Signature signature;
  signature.add(description);
  signature.add(static_cast<int>(device.kind), device.index);
  for (const void* address : addresses) signature.add(alignment_of(address));
  std::shared_ptr<const Prepared> prepared = cache_.find(signature.bytes).value_or(nullptr);
  if (!prepared || (prepared->call && prepared->call->is_stale([&] { return context.stream; }))) {
    std::shared_ptr<const Prepared> fresh = prepare(description, device, addresses, context);
    // A stale call still runs, which is better than none.
    if (!prepared || fresh->call) prepared = std::move(fresh);
    if (!prepared->lacked_memory) cache_.assign(signature.bytes, prepared);
  }
  return prepared;
}

std::shared_ptr<const Shim::Prepared> Shim::prepare(std::string_view text, Device device,
                                                    Call::Addresses addresses, Context context) {
  auto prepared =
      std::make_shared<Prepared>(Prepared{.description = parse_description(text, device)});
  auto& [operation, tensors, options, policy, threads, summary] = prepared->description;
  for (std::size_t i = 0; i < addresses.size(); ++i) tensors.at(i).second.data = addresses[i];
  context.threads = threads;
  try {
    // Threads take turns at timing. One that took its turn behind a queued collective would wait
    // for the thread of another GPU, which might be waiting for that turn. So the queue drains
    // first.
    backend_of(device).time([] {}, context);
    const Call& call =
        prepared->call.emplace(operation, tensors, options, Execution{policy, context});
    std::vector<Report::Row> rows;
    for (const auto& plan : call.plans()) {
      rows.emplace_back(to_string(plan->problem()), plan->traits().vendor ? "vendor" : "own",
                        plan->recipe());
    }
    prepared->tally = report_.tally_for(rows);
  } catch (const Error& error) {
    prepared->tally = tally_after(summary, error);
    prepared->lacked_memory = dynamic_cast<const OutOfMemoryError*>(&error) != nullptr;
  }
  return prepared;
}

std::shared_ptr<Report::Tally> Shim::tally_after(const std::string& summary, const Error& error) {
  std::string reason = error.what();
  if (dynamic_cast<const ArgumentError*>(&error) == nullptr &&
      dynamic_cast<const UnsupportedError*>(&error) == nullptr &&
      dynamic_cast<const OutOfMemoryError*>(&error) == nullptr) {
    warn_once("shim", concat("faltung failed on ", summary, ". Please report this: ", reason));
    reason.insert(0, "faltung failed: ");
  }
  return report_.tally_for({{summary, framework_, reason}});
}

Shim::Refusal Shim::count_as_left(Report::Tally& tally) {
  const auto& [summary, framework, reason] = tally.rows.front();
  ++tally.calls;
  const int64_t seen = ++seen_;
  if (const int64_t left = ++left_; left >= kFewestToWarnOf && 2 * left > seen) {
    warn_once(framework,
              concat("most convolutions are left to ", framework, ". faltung.", framework,
                     ".report() has each reason. That of ", summary, " is: ", reason));
  }
  return reason;
}

void bind_shims(nb::module_& module) {
  nb::class_<Shim>(module, "Shim")
      .def_static("of_jax", &Shim::of_jax, nb::rv_policy::reference)
      .def_static("of_paddle", &Shim::of_paddle, nb::rv_policy::reference)
      .def(
          "plan",
          [](Shim& self, const std::string& description) {
            Shim::Refusal refusal;
            interruptibly({}, nullptr, 0, [&](const Context& context) {
              refusal = self.plan(description, {.check_interrupt = context.check_interrupt});
            });
            return refusal;
          },
          "description"_a)
      .def(
          "check",
          [](Shim& self, const std::string& description, Device device) {
            Shim::Refusal refusal;
            interruptibly({}, nullptr, 0, [&](const Context& /*context*/) {
              refusal = self.check(description, device);
            });
            return refusal;
          },
          "description"_a, "device"_a)
      .def("leave", &Shim::leave, "summary"_a, "reason"_a)
      .def("reset_counts", &Shim::reset_counts)
      .def_prop_ro("report", &Shim::report);

  module.attr("XLA_CPU_HANDLER") = reinterpret_cast<std::uintptr_t>(&handle_xla_cpu_call);
  module.attr("XLA_CUDA_HANDLER") = reinterpret_cast<std::uintptr_t>(&handle_xla_cuda_call);
  module.attr("PADDLE_HANDLER") = reinterpret_cast<std::uintptr_t>(&handle_paddle_call);
  module.def("cached_code", &cached_code, "key"_a, "compile"_a);
}

}  // namespace faltung::python
