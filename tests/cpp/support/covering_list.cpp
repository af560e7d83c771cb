#include "support/covering_list.hpp"

#include "backends/gpu/copy.hpp"
#include "backends/gpu/solvers.hpp"
#include "core/text.hpp"
#include "support/problems.hpp"

namespace faltung::testing {
namespace {

constexpr int kDraws = 1500;

/// Takes a kernel only if it has a trait that no kernel of the same name had before.
class Cover {
 public:
  void add(const Problem& problem, const gpu::Program& program) {
    std::vector<std::string> traits{
        concat(to_string(problem.dtype)),
        concat("pass ", static_cast<int>(problem.pass), size_of(problem.dtype) == 2),
        concat("order ", static_cast<int>(nearest_order(problem, Operand::x)),
               problem.pass == Pass::weight),
        concat("accumulate ", problem.accumulate),
        concat("sums x ", problem.pass == Pass::weight && problem.bias == Bias::x)};
    for (const char* word :
         {"spread", "taps", "reversed", "bundle", "fold", "cell", "async", "alternating"}) {
      if (program.options.find(word) != std::string::npos) traits.emplace_back(word);
    }
    for (const gpu::Launch& launch : program.launches) {
      bool fresh = false;
      for (const std::string& trait : traits)
        fresh |= seen_.emplace(launch.source.name, trait).second;
      if (fresh) sources_.insert(launch.source);
    }
  }

  [[nodiscard]] const std::set<gpu::KernelSource>& sources() const { return sources_; }

 private:
  std::set<std::pair<std::string, std::string>> seen_;
  std::set<gpu::KernelSource> sources_;
};

}  // namespace

std::set<gpu::KernelSource> covering_list(const gpu::Hardware& hardware) {
  Cover cover;
  std::mt19937_64 engine(1);
  for (int draw = 0; draw < kDraws; ++draw) {
    const Problem problem = random_problem(engine);
    for (const gpu::OwnSolver& solver : gpu::kOwnSolvers) {
      if (is_empty(problem) != (solver.kind == Solver::Kind::empty)) continue;
      if (hardware.capability == 0 && !solver.portable) continue;
      for (const auto& program : solver.propose(problem, hardware).programs)
        cover.add(problem, program);
    }
    if (is_empty(problem)) continue;
    cover.add(problem, gpu::copy_program({problem.dtype, view(problem, Operand::x).sizes, problem.x,
                                          dense_layout(problem, Operand::x, Channels::last)}));
  }
  return cover.sources();
}

}  // namespace faltung::testing
