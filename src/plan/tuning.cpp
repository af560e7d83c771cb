#include "plan/tuning.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <memory>

#include "core/text.hpp"

namespace faltung {
namespace {

constexpr std::string_view kHeader = "faltung tuning 1";
constexpr std::array<std::string_view, 8> kLabels{"device     ", "solvers    ", "math       ",
                                                  "workspace  ", "search     ", "problem    ",
                                                  "recipe     ", "standby    "};
constexpr std::array<std::string_view, 4> kMaths{"plain", "transforms", "tf32", "tf32, transforms"};

}  // namespace

std::string to_string(const Tuning& tuning) {
  const std::array<std::string, kLabels.size()> values{
      tuning.setting.device,
      tuning.setting.solvers,
      concat(
          kMaths.at((tuning.setting.math.tf32 ? 2 : 0) + (tuning.setting.math.transforms ? 1 : 0))),
      concat(tuning.setting.max_workspace),
      tuning.search == Search::exhaustive ? "exhaustive" : "measure",
      to_string(tuning.problem),
      tuning.recipe,
      tuning.standby};
  std::string text = concat(kHeader, '\n');
  for (std::size_t i = 0; i < values.size(); ++i) text += concat(kLabels[i], values[i], '\n');
  return text;
}

std::optional<Tuning> parse_tuning(std::string_view text) {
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

  Tuning tuning;
  tuning.setting.device = device;
  tuning.setting.solvers = solvers;
  tuning.setting.math = {.tf32 = math.starts_with("tf32"),
                         .transforms = math.ends_with("transforms")};
  tuning.search = search == "exhaustive" ? Search::exhaustive : Search::measure;
  tuning.recipe = recipe;
  tuning.standby = standby;
  const char* const end = std::to_address(workspace.end());
  const auto number =
      std::from_chars(std::to_address(workspace.begin()), end, tuning.setting.max_workspace);
  if (number.ec != std::errc() || number.ptr != end) return std::nullopt;
  try {
    tuning.problem = parse_problem(problem);
  } catch (const ArgumentError&) {
    return std::nullopt;
  }
  return tuning;
}

}  // namespace faltung
