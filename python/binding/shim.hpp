// What the drop-ins for JAX and Paddle have in common. Their calls come from the framework's own
// threads, as descriptions, and are served with no Python.
#pragma once

#include <nanobind/nanobind.h>

#include <atomic>
#include <optional>
#include <string>
#include <string_view>

#include "api/call_cache.hpp"
#include "description.hpp"
#include "faltung/error.hpp"

namespace faltung::python {

/// Thread-safe.
class Shim {
 public:
  /// Why a call is left to the framework. Nothing if it is faltung's.
  using Refusal = std::optional<std::string>;

  explicit Shim(std::string framework) : framework_(std::move(framework)) {}

  static Shim& of_jax();
  static Shim& of_paddle();

  /// Tunes a call that will come later on the CPU.
  Refusal plan(std::string_view description, const Context& context);
  /// Only asks whether some solver takes a call that will come later. That needs no stream and none
  /// of the device's memory.
  Refusal check(std::string_view description, Device device);
  Refusal run(std::string_view description, Device device, Call::Addresses addresses,
              Context context);
  /// Counts a call that the framework keeps.
  void leave(const std::string& summary, const std::string& reason);

  [[nodiscard]] const Report& report() const { return report_; }
  void reset_counts();

 private:
  struct Prepared {
    std::optional<Call> call;
    std::shared_ptr<Report::Tally> tally;  ///< Without a call, its one row has the reason.
    Description description;
    bool lacked_memory = false;  ///< That may pass, so it is not kept.
  };

  std::shared_ptr<const Prepared> prepared_for(std::string_view description, Device device,
                                               Call::Addresses addresses, const Context& context);
  [[nodiscard]] std::shared_ptr<const Prepared> prepare(std::string_view text, Device device,
                                                        Call::Addresses addresses, Context context);
  std::shared_ptr<Report::Tally> tally_after(const std::string& summary, const Error& error);
  Refusal count_as_left(Report::Tally& tally);

  std::string framework_;
  CallCache<std::shared_ptr<const Prepared>> cache_{Planner::kDefaultCapacity};
  Report report_{Planner::kDefaultCapacity};
  std::atomic<int64_t> seen_ = 0;
  std::atomic<int64_t> left_ = 0;
};

void bind_shims(nanobind::module_& module);

}  // namespace faltung::python
