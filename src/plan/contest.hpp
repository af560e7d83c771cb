// Choosing by measurement: which candidates are built and timed, and when.
//
// Compiling a kernel takes far longer than timing one. So where the estimates see a close race, the
// vendors' ready kernels run in a first heat, and the others are compiled for a second heat only if
// their estimates can match the time that was measured.
//
// Estimates only choose who starts. If the best time is far above the estimate of a candidate that
// was left out, one of them was wrong, and that candidate is timed too.
#pragma once

#include <future>
#include <span>
#include <string>
#include <vector>

#include "plan/key.hpp"
#include "plan/race.hpp"

namespace faltung {

class Contest {
 public:
  /// Builds the first heat's entrants, in parallel. Nothing runs on the device yet.
  /// Candidates come cheapest first.
  Contest(std::span<const Candidate> candidates, const Key& key, Interrupt& interrupt);

  /// Leaves the second heat's entrants building in the background.
  void hold_first_heat(const Context& context);
  /// No winner if there is no entrant, or no memory to time them in.
  Outcome hold_second_heat(const Context& context);

 private:
  using Builds = std::vector<std::future<Entrant>>;

  [[nodiscard]] Builds start(std::span<const Candidate> candidates) const;
  [[nodiscard]] std::vector<Entrant> await(Builds builds) const;
  void hold(const Context& context);
  [[nodiscard]] std::vector<Candidate> challengers() const;

  Key key_;
  Interrupt& interrupt_;
  std::vector<Candidate> candidates_;
  std::string standby_;  // By estimate, if no vendor is close enough to be timed.
  std::vector<Candidate> reserve_;
  Builds builds_;
  std::vector<Entrant> entrants_;  // Built, and not yet timed.
  std::vector<Finisher> finishers_;
};

}  // namespace faltung
