// Keeping calls, so that one which comes again is neither lowered nor planned; and counting them.
#pragma once

#include <atomic>
#include <string>
#include <tuple>
#include <vector>

#include "api/call.hpp"
#include "support/lru_cache.hpp"

namespace faltung {

/// All that a call depends on, in the form in which a front end received it. Add a list's length
/// before its items, so that none can pass for the next list's.
struct Signature {
  Signature() { bytes.reserve(1000); }

  void add(std::integral auto... numbers) {
    const std::array words{static_cast<int64_t>(numbers)...};
    bytes.append(reinterpret_cast<const char*>(words.data()), sizeof(words));
  }
  void add(std::string_view text);
  void add(std::span<const int64_t> list);
  /// Of the address, only the alignment counts.
  void add(const Tensor& tensor);

  std::string bytes;
};

/// What a front end has prepared for each signature: a Call, and whatever goes with it.
template <class Prepared>
using CallCache = LruCache<std::string, Prepared>;

/// How often each problem has run, and on what. Thread-safe.
class Report {
 public:
  /// A problem, whose code ran it, and the recipe, or the reason for leaving it to the framework.
  using Row = std::tuple<std::string, std::string, std::string>;
  /// The passes of one call. Its owner counts each run.
  struct Tally {
    std::vector<Row> rows;
    std::atomic<int64_t> calls = 0;
  };

  /// Past `capacity` tallies, the oldest that nobody holds goes.
  explicit Report(std::size_t capacity) : capacity_(capacity) {}

  /// Calls with the same rows share one.
  std::shared_ptr<Tally> tally_for(const std::vector<Row>& rows);
  /// In the order in which they were first asked for.
  [[nodiscard]] std::vector<std::shared_ptr<Tally>> tallies() const;

 private:
  mutable ForkSafeMutex mutex_;
  std::size_t capacity_;
  std::vector<std::shared_ptr<Tally>> tallies_;
};

/// Runs an operation for the C and C++ interfaces, in a workspace from the context's allocator.
void run_once(Operation operation, const NamedTensors& tensors, const ConvOptions& options,
              const Execution& execution);

}  // namespace faltung
