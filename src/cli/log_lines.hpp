// Finding the problems that FALTUNG_LOG wrote among all else that a job's log holds.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace faltung::cli {

/// What the planner writes between a problem's recipe and its time, and nobody types.
inline constexpr std::string_view kLogMark = ", planned in ";
/// What its lines of timings start with.
inline constexpr std::string_view kLogDetail = "#   ";

/// Without the escape sequences that set a terminal's colours and move its cursor.
std::string without_escapes(std::string_view text);

/// The text of each problem in a line that the planner wrote as `PROBLEM  # ...`. Anything may
/// stand before it, such as a rank, a time or a progress bar, unless that is a comment.
std::vector<std::string_view> logged_problems(std::string_view line);

/// Whether a line was meant as a problem, mistyped or not, and is not some other program's output.
bool resembles_a_problem(std::string_view line);

}  // namespace faltung::cli
