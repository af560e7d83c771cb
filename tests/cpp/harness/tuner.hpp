// A planner's surroundings for the tests of tuning and of the store: solvers that count their runs.
#pragma once

#include <gtest/gtest.h>

#include <atomic>
#include <filesystem>
#include <fstream>

#include "backends/cpu/reference.hpp"
#include "faltung/planner.hpp"
#include "harness/scratch_folder.hpp"
#include "planner/store/record.hpp"
#include "support/text.hpp"

namespace faltung::testing {

inline Problem layer(int batch, int length, std::string_view more = "") {
  return parse_problem(
      concat("forward f32 c=2 k=3 kernel=1 n=", batch, " in=", length, " out=", length, ' ', more));
}

class Tuner : public ::testing::Test {
 protected:
  /// Computes with the reference, counts its runs, and then adds `fault` to the first output.
  Solver solver(std::string name, Solver::Kind kind = Solver::Kind::own, float fault = 0) {
    const auto offer = [this, fault](const Request& request) {
      const auto run = [this, fault, problem = request.problem](const Operands& operands,
                                                                std::byte*, const Context&) {
        ++runs;
        cpu::reference(problem, operands);
        *static_cast<float*>(operands.y) += fault;
      };
      Offer result;
      for (const std::string& tile : tiles) {
        result.candidates.push_back(
            {.recipe = tile, .cost = 1, .build = [run] { return Executable{run}; }});
      }
      return result;
    };
    return {.name = std::move(name),
            .kind = kind,
            .offer = offer,
            .supports = {Feature::bias, Feature::accumulate}};
  }

  /// Plans in a new planner, as a new process would, and says whether anything was timed.
  bool tunes(const Problem& problem, const Policy& policy = {}, const Context& context = {}) {
    Planner planner(solvers, Planner::kDefaultCapacity, folder.path());
    return tunes_in(planner, problem, policy, context);
  }

  bool tunes_in(Planner& planner, const Problem& problem, const Policy& policy = {},
                const Context& context = {}) {
    runs = 0;
    recipe = planner.plan(problem, Device::cpu(), policy, context)->recipe();
    return runs > 0;
  }

  /// Makes the one stored result name another winner.
  void store_winner(const std::string& winner) {
    const std::filesystem::path file = folder.files().at(0);
    TuningRecord record = parse_record(read_file(file)).value();
    record.recipe = winner;
    std::ofstream(file) << to_string(record);
  }

  ScratchFolder folder;
  std::atomic<int> runs = 0;
  std::vector<std::string> tiles{"wide", "tall"};
  std::vector<Solver> solvers{solver("a"), solver("b")};
  std::string recipe;
};

}  // namespace faltung::testing
