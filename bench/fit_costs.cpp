// Fits the cost model of a GPU solver to timings.
//
//   fit_costs measure SOLVER < PROBLEMS > TIMINGS    times some of each problem's programs
//   fit_costs fit SOLVER TABLE < TIMINGS             rewrites the table to explain them best
//
// PROBLEMS has one on each line, TIMINGS is CSV, and TABLE is the solver's file of costs.
#include <algorithm>
#include <cmath>
#include <deque>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <map>
#include <random>

#include "backends/gpu/execute.hpp"
#include "backends/gpu/solvers.hpp"
#include "cost_timings.hpp"
#include "planner/testbed.hpp"

namespace faltung::gpu {
namespace {

/// Of each problem's programs, those that the model ranks first, and so many of the others.
constexpr int kLeaders = 6;
constexpr int kOthers = 14;
/// The model must above all rank one problem's programs, so errors among those count more.
constexpr double kRankingWeight = 4;
/// Keeps a cost that the timings say little about near its present value.
constexpr double kInertia = 0.02;

Programs solver_named(std::string_view name) {
  for (const Solver& solver : own_solvers(Device::Kind::cuda)) {
    if (solver.name == name) return *solver.offer.target<Programs>();
  }
  throw Error(concat(name, " is not one of faltung's own solvers for CUDA"));
}

/// The least time of a run, over so many sets of tensors in turn that the cache holds none.
class ColdBench {
 public:
  explicit ColdBench(const Problem& problem)
      : sets_(std::clamp(static_cast<int>(kRotationBytes / bytes_moved(problem)) + 1, 2, 16)) {
    for (Operands& set : sets_) {
      for (const Operand operand : kOperands) {
        if (!has_elements(problem, operand)) continue;
        member(set, operand) =
            tensors_
                .emplace_back(view(problem, operand), dtype_of(problem, operand),
                              Layout::kFullAlignment, tensors_.size(), Device::cuda(), Context())
                .data();
      }
    }
  }

  [[nodiscard]] double seconds(Gpu& gpu, const Program& program) const {
    const Executable kernel = executable(gpu, program);
    const Buffer workspace(kernel.workspace_size, Device::cuda(), {});
    const auto round = [&] {
      for (const Operands& set : sets_) kernel.run(set, workspace.bytes().data(), {});
    };
    double least = HUGE_VAL;
    for (int i = 0; i < 3; ++i) {
      round();  // It keeps the GPU busy while the others are queued.
      least = std::min(least, gpu.time([&] { round(), round(); }, {}));
    }
    return least / 2 / static_cast<double>(sets_.size());
  }

 private:
  static constexpr double kRotationBytes = 200e6;

  std::vector<Operands> sets_;
  std::deque<ScratchTensor> tensors_;
};

void measure(const Programs& solver) {
  Gpu& gpu = Gpu::at(Device::cuda());
  std::cout << CostTiming::kHeader;
  for (std::string line; std::getline(std::cin, line);) {
    const Problem problem = canonical(parse_problem(line));
    std::vector<Program> programs = solver.on(gpu.hardware(), problem, Recipe("", true)).programs;
    if (programs.size() > kLeaders + kOthers) {
      std::shuffle(programs.begin() + kLeaders, programs.end(), std::mt19937(1));
      programs.resize(kLeaders + kOthers);
    }
    const ColdBench bench(problem);
    for (const Program& program : programs) {
      std::cout << CostTiming{line, program.options, gpu.hardware().bandwidth,
                              1e6 * bench.seconds(gpu, program)};
    }
  }
}

/// The lines of a table read ".name = value,".
struct Table {
  std::vector<std::string> names;
  std::vector<double> costs;

  explicit Table(const std::string& path) {
    std::ifstream file(path);
    std::string name;
    char sign = 0;
    for (double cost = 0; file >> name >> sign >> cost >> sign;) {
      names.push_back(name);
      costs.push_back(cost);
    }
    if (!file.eof()) throw Error(concat("cannot read a table of costs from ", path));
  }

  void write(const std::string& path) const {
    std::ofstream file(path);
    for (std::size_t i = 0; i < names.size(); ++i)
      file << names[i] << " = " << std::setprecision(3) << costs[i] << ",\n";
    if (!file.flush()) throw Error(concat("cannot write ", path));
  }
};

class Fit {
  using Costs = std::vector<double>;

 public:
  /// Reads the timings. A recipe that the solver no longer has is left out.
  Fit(const Programs& solver, Costs present) : present_(std::move(present)) {
    for (const auto& [text, recipe, bandwidth, microseconds] : read_cost_timings(std::cin)) {
      const Hardware hardware{.bandwidth = bandwidth};
      for (const Program& program :
           solver.on(hardware, canonical(parse_problem(text)), Recipe(recipe)).programs) {
        if (program.options == recipe && program.estimate)
          by_problem_[text].push_back({program.estimate, hardware, microseconds / 1e6});
      }
    }
    if (by_problem_.empty()) throw Error("no timing is of a program that has a table of costs");
  }

  /// By coordinate descent, in ever smaller factors.
  [[nodiscard]] Costs best() const {
    Costs best = present_;
    double least = loss_of(best);
    for (double factor = 2; factor > 1.005;) {
      const double before = least;
      for (std::size_t i = 0; i < best.size(); ++i) {
        for (const double change : {factor, 1 / factor}) {
          Costs costs = best;
          costs[i] *= change;
          if (const double loss = loss_of(costs); loss < least) least = loss, best = costs;
        }
      }
      if (least == before) factor = std::sqrt(factor);
    }
    return best;
  }

  /// How far the estimates are off, and how much slower each problem's favourite is than its
  /// fastest.
  void report(const char* title, const Costs& costs) const {
    double errors = 0;
    double count = 0;
    double regrets = 0;
    for (const auto& [text, timings] : by_problem_) {
      const auto estimate = [&](const Timing& each) { return each.estimate(each.hardware, costs); };
      for (const Timing& each : timings)
        errors += std::abs(std::log(estimate(each) / each.seconds));
      count += static_cast<double>(timings.size());
      regrets += std::log(std::ranges::min(timings, {}, estimate).seconds /
                          std::ranges::min(timings, {}, &Timing::seconds).seconds);
    }
    std::cout << title << ", " << count << " timings: estimates are off by "
              << 100 * std::expm1(errors / count) << "%, and the first choice is "
              << 100 * std::expm1(regrets / static_cast<double>(by_problem_.size()))
              << "% behind\n";
  }

 private:
  struct Timing {
    decltype(Program::estimate) estimate;
    Hardware hardware;
    double seconds = 0;
  };

  [[nodiscard]] double loss_of(const Costs& costs) const {
    double loss = 0;
    for (const auto& [text, timings] : by_problem_) {
      double sum = 0;
      double squares = 0;
      for (const auto& [estimate, hardware, measured] : timings) {
        const double error = std::log(estimate(hardware, costs) / measured);
        sum += error;
        squares += error * error;
      }
      loss +=
          squares + kRankingWeight * (squares - sum * sum / static_cast<double>(timings.size()));
    }
    for (std::size_t i = 0; i < costs.size(); ++i)
      loss += kInertia * std::pow(std::log(costs[i] / present_[i]), 2);
    return loss;
  }

  Costs present_;
  std::map<std::string, std::vector<Timing>> by_problem_;
};

void fit(const Programs& solver, const std::string& path) {
  Table table(path);
  const Fit fit(solver, table.costs);
  fit.report("Before", table.costs);
  table.costs = fit.best();
  fit.report("After", table.costs);
  table.write(path);
}

}  // namespace
}  // namespace faltung::gpu

int main(int count, char** arguments) try {
  using namespace faltung::gpu;
  const std::string_view command = count > 1 ? arguments[1] : "";
  if (command == "measure" && count == 3) {
    measure(solver_named(arguments[2]));
  } else if (command == "fit" && count == 4) {
    fit(solver_named(arguments[2]), arguments[3]);
  } else {
    std::cerr << "usage: fit_costs measure SOLVER < PROBLEMS > TIMINGS\n"
                 "       fit_costs fit SOLVER TABLE < TIMINGS\n";
    return 2;
  }
} catch (const std::exception& error) {
  std::cerr << "fit_costs: " << error.what() << '\n';
  return 1;
}
