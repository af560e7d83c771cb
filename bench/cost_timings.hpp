// The timings that a GPU solver's cost model is fitted to, as lines of CSV.
#pragma once

#include <iomanip>
#include <sstream>
#include <string>
#include <vector>

namespace faltung::gpu {

struct CostTiming {
  static constexpr const char* kHeader = "problem,recipe,bytes_per_second,microseconds\n";

  std::string problem;
  std::string recipe;
  double bandwidth = 0;  ///< Of the GPU that it ran on.
  double microseconds = 0;

  friend std::ostream& operator<<(std::ostream& out, const CostTiming& timing) {
    return out << std::quoted(timing.problem) << ',' << std::quoted(timing.recipe) << ','
               << timing.bandwidth << ',' << timing.microseconds << '\n';
  }
};

inline std::vector<CostTiming> read_cost_timings(std::istream& in) {
  std::vector<CostTiming> timings;
  std::string line;
  std::getline(in, line);  // The header.
  while (std::getline(in, line)) {
    CostTiming& timing = timings.emplace_back();
    char comma = 0;
    std::istringstream(line) >> std::quoted(timing.problem) >> comma >>
        std::quoted(timing.recipe) >> comma >> timing.bandwidth >> comma >> timing.microseconds;
  }
  return timings;
}

}  // namespace faltung::gpu
