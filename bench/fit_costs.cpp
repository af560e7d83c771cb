// Fits the cost model of a GPU solver to timings.
//
//   fit_costs measure SOLVER < PROBLEMS > TIMINGS    times some of each problem's programs
//   fit_costs fit SOLVER < TIMINGS > TABLE           prints the table that explains them best
//
// PROBLEMS has one on each line. TIMINGS is CSV, and TABLE takes the place of the hopper_costs.inc
// in the solver's folder.
#include <algorithm>
#include <cmath>
#include <deque>
#include <iomanip>
#include <iostream>
#include <map>
#include <optional>
#include <random>
#include <sstream>

#include "backends/gpu/execute.hpp"
#include "backends/gpu/families/depthwise_toeplitz/schedules.hpp"
#include "backends/gpu/families/gemm_planar/schedules.hpp"
#include "backends/gpu/families/gemm_wgmma/schedules.hpp"
#include "backends/gpu/solvers.hpp"
#include "planner/testbed.hpp"
#include "problem/merging.hpp"

namespace faltung::gpu {
namespace {

/// Of each problem's programs, those that the model ranks first, and so many of the others.
constexpr int kLeaders = 3;
constexpr int kOthers = 4;
/// The model must above all rank one problem's programs, so errors among those count more.
constexpr double kRankingWeight = 4;
/// Keeps a cost that the timings say little about near its present value.
constexpr double kInertia = 0.02;

#define FALTUNG_COST(name) std::pair(#name, &Costs::name)

/// For the families that have one kind of schedule for the weight pass, and one for the others.
template <class Forward, class Grad, class Layer>
auto counts_by_pass(const Layer& layer, Pass pass, const Hardware& hardware,
                    const std::string& recipe) {
  std::optional<decltype(Forward::counts)> counts;
  const auto add = [&](const auto& schedule) {
    if (program_of(layer, schedule).options == recipe) counts = schedule.counts;
  };
  if (pass == Pass::weight) {
    for_each_schedule(layer, hardware, Recipe(recipe), std::function<void(const Grad&)>(add));
  } else {
    for_each_schedule(layer, hardware, Recipe(recipe), std::function<void(const Forward&)>(add));
  }
  return counts;
}

/// A model names its solver, its table and that table's entries, and finds a recipe's counts.
struct Wgmma {
  using Counts = wgmma::Counts;
  using Costs = wgmma::Costs;
  static constexpr Family* kFamily = offer_gemm_wgmma;
  static constexpr auto kPresent = wgmma::hopper_costs;
  static constexpr std::array kCosts{FALTUNG_COST(product),
                                     FALTUNG_COST(group),
                                     FALTUNG_COST(shared_byte),
                                     FALTUNG_COST(cached_byte),
                                     FALTUNG_COST(all_cached_byte),
                                     FALTUNG_COST(distinct_byte),
                                     FALTUNG_COST(copied_box),
                                     FALTUNG_COST(copied_line),
                                     FALTUNG_COST(source_wait),
                                     FALTUNG_COST(weight_wait),
                                     FALTUNG_COST(trip),
                                     FALTUNG_COST(fill_instruction),
                                     FALTUNG_COST(boxed_sum),
                                     FALTUNG_COST(tile),
                                     FALTUNG_COST(start),
                                     FALTUNG_COST(first_byte),
                                     FALTUNG_COST(memory_share),
                                     FALTUNG_COST(packing),
                                     FALTUNG_COST(packed_byte),
                                     FALTUNG_COST(reducing),
                                     FALTUNG_COST(partial_byte),
                                     FALTUNG_COST(scattered_weight)};

  static std::optional<Counts> counts_of(const Problem& problem, const Hardware& hardware,
                                         const std::string& recipe) {
    return counts_by_pass<wgmma::ForwardSchedule, wgmma::GradSchedule>(
        wgmma::Layer(with_merged_axes(problem)), problem.pass, hardware, recipe);
  }
};

struct Planar {
  using Counts = planar::Counts;
  using Costs = planar::Costs;
  static constexpr Family* kFamily = offer_gemm_planar;
  static constexpr auto kPresent = planar::hopper_costs;
  static constexpr std::array kCosts{FALTUNG_COST(column),
                                     FALTUNG_COST(narrowest_product),
                                     FALTUNG_COST(group),
                                     FALTUNG_COST(operand),
                                     FALTUNG_COST(cleared_operand),
                                     FALTUNG_COST(shared_column),
                                     FALTUNG_COST(load_cycle),
                                     FALTUNG_COST(filled_byte),
                                     FALTUNG_COST(lone_column),
                                     FALTUNG_COST(lone_group),
                                     FALTUNG_COST(lone_k_tile),
                                     FALTUNG_COST(lone_load),
                                     FALTUNG_COST(lone_operand),
                                     FALTUNG_COST(lone_cleared_operand),
                                     FALTUNG_COST(cached_byte),
                                     FALTUNG_COST(all_cached_byte),
                                     FALTUNG_COST(order),
                                     FALTUNG_COST(box),
                                     FALTUNG_COST(line),
                                     FALTUNG_COST(zero_chunk),
                                     FALTUNG_COST(run),
                                     FALTUNG_COST(wait),
                                     FALTUNG_COST(job),
                                     FALTUNG_COST(part),
                                     FALTUNG_COST(stored_line),
                                     FALTUNG_COST(stored_sector),
                                     FALTUNG_COST(shuffle),
                                     FALTUNG_COST(memory_share),
                                     FALTUNG_COST(start),
                                     FALTUNG_COST(first_byte),
                                     FALTUNG_COST(packing),
                                     FALTUNG_COST(packed_byte),
                                     FALTUNG_COST(reducing),
                                     FALTUNG_COST(partial_byte),
                                     FALTUNG_COST(scattered_weight)};

  static std::optional<Counts> counts_of(const Problem& problem, const Hardware& hardware,
                                         const std::string& recipe) {
    return counts_by_pass<planar::ForwardSchedule, planar::GradSchedule>(
        with_merged_axes(problem), problem.pass, hardware, recipe);
  }
};

struct Bands {
  using Counts = toeplitz::Counts;
  using Costs = toeplitz::Costs;
  static constexpr Family* kFamily = offer_depthwise_toeplitz;
  static constexpr auto kPresent = toeplitz::hopper_costs;
  static constexpr std::array kCosts{FALTUNG_COST(product),        FALTUNG_COST(split_product),
                                     FALTUNG_COST(instruction),    FALTUNG_COST(shared_cycle),
                                     FALTUNG_COST(request),        FALTUNG_COST(cached_byte),
                                     FALTUNG_COST(partial_sector), FALTUNG_COST(memory_share),
                                     FALTUNG_COST(lone_product),   FALTUNG_COST(lone_multiplying),
                                     FALTUNG_COST(lone_moving),    FALTUNG_COST(lone_shared_cycle),
                                     FALTUNG_COST(lone_fixed),     FALTUNG_COST(wait),
                                     FALTUNG_COST(awaited_byte),   FALTUNG_COST(block),
                                     FALTUNG_COST(start),          FALTUNG_COST(reducing),
                                     FALTUNG_COST(partial_byte)};

  static std::optional<Counts> counts_of(const Problem& problem, const Hardware& hardware,
                                         const std::string& recipe) {
    std::optional<Counts> counts;
    toeplitz::for_each_schedule(problem, hardware, Recipe(recipe),
                                [&](const toeplitz::Schedule& each) {
                                  if (program_of(each, problem, hardware).options == recipe)
                                    counts = each.counts;
                                });
    return counts;
  }
};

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

void measure(Family* family) {
  Gpu& gpu = Gpu::at(Device::cuda());
  std::cout << "problem,recipe,bytes_per_second,microseconds\n";
  for (std::string line; std::getline(std::cin, line);) {
    const Problem problem = canonical(parse_problem(line));
    std::vector<Program> programs =
        Programs{family}.on(gpu.hardware(), problem, Recipe("", true)).programs;
    if (programs.size() > kLeaders + kOthers) {
      std::shuffle(programs.begin() + kLeaders, programs.end(), std::mt19937(1));
      programs.resize(kLeaders + kOthers);
    }
    const ColdBench bench(problem);
    for (const Program& program : programs) {
      std::cout << std::quoted(line) << ',' << std::quoted(program.options) << ','
                << gpu.hardware().bandwidth << ',' << 1e6 * bench.seconds(gpu, program) << '\n';
    }
  }
}

template <class Model>
class Fit {
  using Costs = Model::Costs;
  static_assert(Model::kCosts.size() * sizeof(double) == sizeof(Costs));

 public:
  /// Reads the timings. A recipe that the solver no longer has is left out.
  Fit() {
    std::string line;
    std::getline(std::cin, line);
    while (std::getline(std::cin, line)) {
      std::string text;
      std::string recipe;
      char comma = 0;
      Hardware hardware;
      double microseconds = 0;
      std::istringstream(line) >> std::quoted(text) >> comma >> std::quoted(recipe) >> comma >>
          hardware.bandwidth >> comma >> microseconds;
      if (const auto counts = Model::counts_of(canonical(parse_problem(text)), hardware, recipe))
        by_problem_[text].push_back({*counts, hardware, microseconds / 1e6});
    }
  }

  /// By coordinate descent, in ever smaller factors.
  void print_table() const {
    Costs best = Model::kPresent();
    double least = loss_of(best);
    for (double factor = 2; factor > 1.005;) {
      const double before = least;
      for (const auto& [name, cost] : Model::kCosts) {
        for (const double change : {factor, 1 / factor}) {
          Costs costs = best;
          costs.*cost *= change;
          if (const double loss = loss_of(costs); loss < least) least = loss, best = costs;
        }
      }
      if (least == before) factor = std::sqrt(factor);
    }
    report("Before", Model::kPresent());
    report("After", best);
    for (const auto& [name, cost] : Model::kCosts) {
      std::cout << '.' << name << " = " << std::setprecision(3) << best.*cost << ",\n";
    }
  }

 private:
  struct Timing {
    Model::Counts counts;
    Hardware hardware;
    double seconds = 0;
  };

  [[nodiscard]] double loss_of(const Costs& costs) const {
    double loss = 0;
    for (const auto& [text, timings] : by_problem_) {
      double sum = 0;
      double squares = 0;
      for (const auto& [counts, hardware, measured] : timings) {
        const double error = std::log(seconds(counts, hardware, costs) / measured);
        sum += error;
        squares += error * error;
      }
      loss +=
          squares + kRankingWeight * (squares - sum * sum / static_cast<double>(timings.size()));
    }
    for (const auto& [name, cost] : Model::kCosts) {
      loss += kInertia * std::pow(std::log(costs.*cost / Model::kPresent().*cost), 2);
    }
    return loss;
  }

  /// How far the estimates are off, and how much slower each problem's favourite is than its
  /// fastest.
  void report(const char* title, const Costs& costs) const {
    double errors = 0;
    double count = 0;
    double regrets = 0;
    for (const auto& [text, timings] : by_problem_) {
      const auto estimate = [&](const Timing& each) {
        return seconds(each.counts, each.hardware, costs);
      };
      for (const Timing& each : timings)
        errors += std::abs(std::log(estimate(each) / each.seconds));
      count += static_cast<double>(timings.size());
      regrets += std::log(std::ranges::min(timings, {}, estimate).seconds /
                          std::ranges::min(timings, {}, &Timing::seconds).seconds);
    }
    std::cerr << title << ", " << count << " timings: estimates are off by "
              << 100 * std::expm1(errors / count) << "%, and the first choice is "
              << 100 * std::expm1(regrets / static_cast<double>(by_problem_.size()))
              << "% behind\n";
  }

  std::map<std::string, std::vector<Timing>> by_problem_;
};

template <class Model>
void run(std::string_view command) {
  command == "fit" ? Fit<Model>().print_table() : measure(Model::kFamily);
}

}  // namespace
}  // namespace faltung::gpu

int main(int count, char** arguments) try {
  using namespace faltung::gpu;
  const std::map<std::string_view, void (*)(std::string_view)> solvers{
      {"cuda.wgmma", run<Wgmma>},
      {"cuda.planar", run<Planar>},
      {"cuda.depthwise_bands", run<Bands>}};
  const std::string_view command = count == 3 ? arguments[1] : "";
  if ((command != "measure" && command != "fit") || !solvers.contains(arguments[2])) {
    std::cerr << "usage: fit_costs measure SOLVER < PROBLEMS, or fit_costs fit SOLVER < TIMINGS\n"
                 "SOLVER is cuda.wgmma, cuda.planar or cuda.depthwise_bands\n";
    return 2;
  }
  solvers.at(arguments[2])(command);
} catch (const std::exception& error) {
  std::cerr << "fit_costs: " << error.what() << '\n';
  return 1;
}
