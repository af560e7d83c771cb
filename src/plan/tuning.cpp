#include "plan/tuning.hpp"

#include <array>
#include <charconv>

#include "core/text.hpp"

namespace faltung {
namespace {

constexpr std::string_view kHeader = "faltung tuning 1";
constexpr std::array<std::string_view, 6> kLabels{"device     ", "solvers    ", "workspace  ",
                                                  "search     ", "problem    ", "recipe     "};

}  // namespace

std::string to_string(const Tuning& tuning) {
  const std::array<std::string, kLabels.size()> values{
      tuning.setting.device,
      tuning.setting.solvers,
      concat(tuning.setting.max_workspace),
      tuning.search == Search::exhaustive ? "exhaustive" : "measure",
      to_string(tuning.problem),
      tuning.recipe};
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
  const auto& [device, solvers, workspace, search, problem, recipe] = values;

  Tuning tuning{.setting = {std::string(device), std::string(solvers)},
                .search = search == "exhaustive" ? Search::exhaustive : Search::measure,
                .recipe = std::string(recipe)};
  const char* const end = workspace.data() + workspace.size();
  const auto number = std::from_chars(workspace.data(), end, tuning.setting.max_workspace);
  if (number.ec != std::errc() || number.ptr != end) return std::nullopt;
  try {
    tuning.problem = parse_problem(problem);
  } catch (const ArgumentError&) {
    return std::nullopt;
  }
  return tuning;
}

}  // namespace faltung
