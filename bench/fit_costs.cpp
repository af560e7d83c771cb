// Fits the cost model of cuda.wgmma to timings.
//
//   fit_costs measure < PROBLEMS > TIMINGS    times a sample of each problem's programs on the GPU
//   fit_costs fit < TIMINGS > TABLE           prints the table that explains them best
//
// PROBLEMS has one on each line. TIMINGS is CSV, and TABLE takes the place of hopper_costs.inc.
#include <algorithm>
#include <cmath>
#include <iomanip>
#include <iostream>
#include <map>
#include <random>
#include <sstream>

#include "backends/gpu/execute.hpp"
#include "backends/gpu/families/gemm_wgmma/schedules.hpp"
#include "backends/gpu/solvers.hpp"
#include "planner/testbed.hpp"
#include "problem/merging.hpp"

namespace faltung::gpu::wgmma {
namespace {

/// Of each problem's programs, those that the model ranks first, and so many of the others.
constexpr int kLeaders = 3;
constexpr int kOthers = 4;
/// The model must above all rank one problem's programs, so errors among those count more.
constexpr double kRankingWeight = 4;
/// Keeps a cost that the timings say little about near its present value.
constexpr double kInertia = 0.02;

#define FALTUNG_COST(name) std::pair(#name, &Costs::name)
constexpr std::array kCosts{FALTUNG_COST(product),
                            FALTUNG_COST(group),
                            FALTUNG_COST(shared_byte),
                            FALTUNG_COST(request),
                            FALTUNG_COST(cached_byte),
                            FALTUNG_COST(all_cached_byte),
                            FALTUNG_COST(distinct_byte),
                            FALTUNG_COST(copied_box),
                            FALTUNG_COST(copied_line),
                            FALTUNG_COST(source_wait),
                            FALTUNG_COST(weight_wait),
                            FALTUNG_COST(trip),
                            FALTUNG_COST(fill_instruction),
                            FALTUNG_COST(transposed_byte),
                            FALTUNG_COST(transposed_box),
                            FALTUNG_COST(boxed_sum),
                            FALTUNG_COST(staged_sum),
                            FALTUNG_COST(strip_store),
                            FALTUNG_COST(tile),
                            FALTUNG_COST(start),
                            FALTUNG_COST(first_byte),
                            FALTUNG_COST(memory_share),
                            FALTUNG_COST(packing),
                            FALTUNG_COST(packed_byte),
                            FALTUNG_COST(reducing),
                            FALTUNG_COST(partial_byte),
                            FALTUNG_COST(scattered_weight)};
static_assert(kCosts.size() * sizeof(double) == sizeof(Costs));

void measure() {
  const Device device = Device::cuda();
  Gpu& gpu = Gpu::at(device);
  std::cout << "problem,recipe,bytes_per_second,microseconds\n";
  for (std::string line; std::getline(std::cin, line);) {
    const Problem problem = canonical(parse_problem(line));
    std::vector<Program> programs =
        Programs{offer_gemm_wgmma}.on(gpu.hardware(), problem, Recipe("", true)).programs;
    if (programs.size() > kLeaders + kOthers) {
      std::shuffle(programs.begin() + kLeaders, programs.end(), std::mt19937(1));
      programs.resize(kLeaders + kOthers);
    }
    const Testbed testbed(problem, device, {});
    for (const Program& program : programs) {
      const Plan plan(problem, device, {}, executable(gpu, program));
      std::cout << std::quoted(line) << ',' << std::quoted(program.options) << ','
                << gpu.hardware().bandwidth << ',' << 1e6 * testbed.time(plan).seconds << '\n';
    }
  }
}

struct Timing {
  Counts counts;
  Hardware hardware;
  double seconds = 0;
};
using TimingsByProblem = std::map<std::string, std::vector<Timing>>;

/// A recipe that the solver no longer has is left out.
TimingsByProblem read_timings() {
  TimingsByProblem timings;
  std::string line;
  std::getline(std::cin, line);
  while (std::getline(std::cin, line)) {
    std::string text;
    std::string recipe;
    char comma = 0;
    Timing timing;
    std::istringstream(line) >> std::quoted(text) >> comma >> std::quoted(recipe) >> comma >>
        timing.hardware.bandwidth >> comma >> timing.seconds;
    timing.seconds /= 1e6;
    const Layer layer(with_merged_axes(canonical(parse_problem(text))));
    const auto add = [&]<class Config>(const Schedule<Config>& schedule) {
      timing.counts = schedule.counts;
      if (program_of(layer, schedule).options == recipe) timings[text].push_back(timing);
    };
    if (layer.problem.pass == Pass::weight) {
      for_each_schedule(layer, timing.hardware, Recipe(recipe), Visit<GradSchedule>(add));
    } else {
      for_each_schedule(layer, timing.hardware, Recipe(recipe), Visit<ForwardSchedule>(add));
    }
  }
  return timings;
}

double loss_of(const Costs& costs, const TimingsByProblem& all) {
  double loss = 0;
  for (const auto& [text, timings] : all) {
    double sum = 0;
    double squares = 0;
    for (const auto& [counts, hardware, measured] : timings) {
      const double error = std::log(seconds(counts, hardware, costs) / measured);
      sum += error;
      squares += error * error;
    }
    loss += squares + kRankingWeight * (squares - sum * sum / static_cast<double>(timings.size()));
  }
  for (const auto& [name, cost] : kCosts) {
    loss += kInertia * std::pow(std::log(costs.*cost / hopper_costs().*cost), 2);
  }
  return loss;
}

/// How far the estimates are off, and how much slower each problem's favourite is than its fastest.
void report(const char* title, const Costs& costs, const TimingsByProblem& all) {
  double errors = 0;
  double count = 0;
  double regrets = 0;
  for (const auto& [text, timings] : all) {
    const auto estimate = [&](const Timing& each) {
      return seconds(each.counts, each.hardware, costs);
    };
    for (const Timing& each : timings) errors += std::abs(std::log(estimate(each) / each.seconds));
    count += static_cast<double>(timings.size());
    regrets += std::log(std::ranges::min(timings, {}, estimate).seconds /
                        std::ranges::min(timings, {}, &Timing::seconds).seconds);
  }
  std::cerr << title << ", " << count << " timings: estimates are off by "
            << 100 * std::expm1(errors / count) << "%, and the first choice is "
            << 100 * std::expm1(regrets / static_cast<double>(all.size())) << "% behind\n";
}

/// By coordinate descent, in ever smaller factors.
void fit() {
  const TimingsByProblem timings = read_timings();
  Costs best = hopper_costs();
  double least = loss_of(best, timings);
  for (double factor = 2; factor > 1.005;) {
    const double before = least;
    for (const auto& [name, cost] : kCosts) {
      for (const double change : {factor, 1 / factor}) {
        Costs costs = best;
        costs.*cost *= change;
        if (const double loss = loss_of(costs, timings); loss < least) least = loss, best = costs;
      }
    }
    if (least == before) factor = std::sqrt(factor);
  }
  report("Before", hopper_costs(), timings);
  report("After", best, timings);
  for (const auto& [name, cost] : kCosts) {
    std::cout << '.' << name << " = " << std::setprecision(3) << best.*cost << ",\n";
  }
}

}  // namespace
}  // namespace faltung::gpu::wgmma

int main(int count, char** arguments) try {
  const std::string_view command = count == 2 ? arguments[1] : "";
  if (command != "measure" && command != "fit") {
    std::cerr << "usage: fit_costs measure < PROBLEMS, or fit_costs fit < TIMINGS\n";
    return 2;
  }
  command == "fit" ? faltung::gpu::wgmma::fit() : faltung::gpu::wgmma::measure();
} catch (const std::exception& error) {
  std::cerr << "fit_costs: " << error.what() << '\n';
  return 1;
}
