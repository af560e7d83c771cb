// A solver is a function from a problem to the ways in which it could solve it. It keeps no state,
// may be asked on any thread, and makes no choice: the planner filters, ranks, builds and times
// what it offers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "faltung/context.hpp"
#include "faltung/problem.hpp"

namespace faltung {

/// What a problem may ask for beyond the plain formula.
enum class Feature : std::uint8_t {
  bias,           ///< The forward or data pass adds a bias.
  bias_gradient,  ///< The weight pass writes the bias's gradient too.
  accumulate,
  padding_modes,  ///< Some axis is padded with other than zeros.
  residual,
  activation,
  segments,
  history,
  next_history,
  backward,  ///< Pass::backward.
  moments,
  prologue,  ///< An activation of x, or an affine, or both.
};

/// What a candidate does that a policy might forbid.
struct Traits {
  bool vendor = false;        ///< Runs code that is not faltung's. Set by the planner.
  bool deterministic = true;  ///< Gives the same bits on every run and with any thread count.
  bool tf32 = false;
  bool transform = false;

  bool operator==(const Traits&) const = default;
};

/// A built candidate.
struct Executable {
  /// Never allocates device memory, compiles or synchronises, and may be called from many threads.
  /// The outputs (unless accumulating) and the workspace may hold anything beforehand.
  std::function<void(const Operands&, std::byte* workspace, const Context&)> run;
  std::size_t workspace_size = 0;
};

/// One way to solve one problem.
struct Candidate {
  /// A solver writes what tells this candidate from its others, such as "tile=4x8", or nothing.
  /// The planner makes that "name[tile=4x8]"; for an adapter, "name(the child's recipe)".
  std::string recipe;
  Traits traits;
  double cost = 0;  ///< Estimated seconds, from the problem and the device alone.
  /// Does the slow part, such as compiling, on any thread. Returns nothing if only now it turns out
  /// that the candidate cannot run.
  std::function<std::optional<Executable>()> build;
  std::string solver;  ///< The one that does the arithmetic. Set by the planner.
  /// Whether `build` may have to run a compiler, other than for one of the few kernels that all
  /// problems share. The planner then needs a better reason to call it.
  bool compiles = false;
  /// If set, it gives a few other ways to launch or tile this candidate's kernels, which so need
  /// no compilation. They are timed if it wins.
  std::function<std::vector<Candidate>()> variants;
};

/// A solver's answer: candidates, or the reason for having none.
struct Offer {
  std::vector<Candidate> candidates;
  std::string refusal;

  static Offer decline(std::string reason) { return {{}, std::move(reason)}; }
};

/// The question put to a solver. Candidates outlive it, so they copy what they need.
struct Request {
  Problem problem;  ///< Canonical.
  Device device;
  /// For adapters: the candidates that the policy allows for a related problem, cheapest first.
  std::function<std::vector<Candidate>(const Problem&)> candidates_for;
  /// For adapters, which size their copies by it. Other solvers may leave it to the planner.
  std::size_t max_workspace = SIZE_MAX;
  /// If not empty, the planner is after the candidate with this recipe, as its solver wrote it. A
  /// solver may then skip its search, and offer that one alone. It may come from a damaged file.
  std::string wanted_recipe;
  /// Whether the policy allows a candidate with these traits. It is for a solver that must limit
  /// how many it offers; others leave that to the planner.
  std::function<bool(const Traits&)> allows = [](const Traits&) { return true; };
  /// The planner is after a stopgap: one candidate, soon, that compiles nothing. It is a hint. A
  /// wanted recipe is then that of another size, and any candidate like it will do.
  bool in_haste = false;
  /// The search is exhaustive, so candidates that the estimate ranks low are welcome too.
  bool is_exhaustive = false;
};

struct Solver {
  enum class Kind : std::uint8_t {
    own,      ///< faltung's kernels.
    vendor,   ///< Anyone else's. It is not given sums that are too long to trust it with.
    adapter,  ///< Restates a problem, and wraps the candidates for the restated one.
    empty,    ///< The only kind that is asked about problems with an extent of zero.
  };

  std::string name;
  Kind kind = Kind::own;
  std::optional<Device::Kind> device;  ///< Nothing means any.
  std::function<Offer(const Request&)> offer;
  int revision = 1;  ///< Goes up when earlier timings of its recipes no longer hold.
  /// Optional. Names the outside code that its timings also depend on, such as "cuDNN 9.19.0", or
  /// throws Error to say why that is missing.
  std::function<std::string()> library;
  /// It is never asked about a problem with any other feature. Adapters may supply those around it.
  std::vector<Feature> supports;
};

/// The solvers that faltung comes with. Append to the list and give it to a Planner to add one.
FALTUNG_API std::vector<Solver> default_solvers();

}  // namespace faltung
