#include "planner/store/record.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <memory>

#include "support/text.hpp"

namespace faltung {
namespace {

constexpr std::string_view kHeader = "faltung tuning 1";
constexpr std::array<std::string_view, 8> kLabels{"device     ", "solvers    ", "math       ",
                                                  "workspace  ", "search     ", "problem    ",
                                                  "recipe     ", "standby    "};
constexpr std::array<std::string_view, 4> kMaths{"plain", "transforms", "tf32", "tf32, transforms"};

}  // namespace

std::string to_string(const TuningRecord& record) {
  const std::array<std::string, kLabels.size()> values{
      record.tuning_key.device,
      record.tuning_key.solvers,
      concat(kMaths.at((record.tuning_key.math.tf32 ? 2 : 0) +
                       (record.tuning_key.math.transforms ? 1 : 0))),
      concat(record.tuning_key.max_workspace),
      record.search == Search::exhaustive ? "exhaustive" : "measure",
      to_string(record.problem),
      record.recipe,
      record.standby};
  std::string text = concat(kHeader, '\n');
  for (std::size_t i = 0; i < values.size(); ++i) text += concat(kLabels[i], values[i], '\n');
  return text;
}

std::optional<TuningRecord> parse_record(std::string_view text) {
  // The last line ends with a newline too, which shows that the text was not cut short.
  const std::vector<std::string_view> lines = split(text, '\n');
  if (lines.size() != kLabels.size() + 2 || lines.front() != kHeader || !lines.back().empty()) {
    return std::nullopt;
  }
  std::array<std::string_view, kLabels.size()> values;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (!lines[i + 1].starts_with(kLabels[i])) return std::nullopt;
    values[i] = lines[i + 1].substr(kLabels[i].size());
  }
  const auto& [device, solvers, math, workspace, search, problem, recipe, standby] = values;
  if (std::find(kMaths.begin(), kMaths.end(), math) == kMaths.end()) return std::nullopt;

  TuningRecord record;
  record.tuning_key.device = device;
  record.tuning_key.solvers = solvers;
  record.tuning_key.math = {.tf32 = math.starts_with("tf32"),
                            .transforms = math.ends_with("transforms")};
  record.search = search == "exhaustive" ? Search::exhaustive : Search::measure;
  record.recipe = recipe;
  record.standby = standby;
  const char* const end = std::to_address(workspace.end());
  const auto number =
      std::from_chars(std::to_address(workspace.begin()), end, record.tuning_key.max_workspace);
  if (number.ec != std::errc() || number.ptr != end) return std::nullopt;
  try {
    record.problem = parse_problem(problem);
  } catch (const ArgumentError&) {
    return std::nullopt;
  }
  return record;
}

}  // namespace faltung
