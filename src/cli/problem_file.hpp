// Files of problems, one on each line, as people and their editors write them, and whole logs.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "faltung/problem.hpp"

namespace faltung::cli {

/// The distinct problems in a file's contents, in order. `#` starts a comment. In a file that has
/// a line from FALTUNG_LOG, what does not resemble a problem is other output, and is passed over.
/// Throws ArgumentError, which gives the number and the fault of each bad line after `name`.
std::vector<Problem> parse_problem_file(std::string_view name, std::string_view bytes);

}  // namespace faltung::cli
