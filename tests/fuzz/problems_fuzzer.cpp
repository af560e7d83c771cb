// Any bytes are either refused as a problem file, or give problems whose text parses back. As the
// other output of a job, they do not hide a problem that is logged after them.
#include <algorithm>

#include "cli/problem_file.hpp"
#include "fuzzer.hpp"
#include "support/text.hpp"

namespace faltung::testing {
namespace {

void fuzz_as_file(std::string_view bytes) {
  std::vector<Problem> problems;
  try {
    problems = cli::parse_problem_file("input", bytes);
  } catch (const ArgumentError&) {
    return;
  }
  for (const Problem& problem : problems) {
    require(canonical(problem) == problem);
    require(parse_problem(to_string(problem)) == problem);
  }
}

void fuzz_as_other_output(std::string_view bytes) {
  static const Problem logged = parse_problem("data f16 n=7 c=3 k=5 in=9 out=7 kernel=3");
  const bool may_be_a_comment =
      bytes.find('#', bytes.find_last_of("\r\n") + 1) != std::string::npos;
  const std::string log =
      concat(bytes, may_be_a_comment ? "\n" : "", to_string(logged), "  # a, planned in 1 ms\n");
  try {
    const std::vector<Problem> problems = cli::parse_problem_file("input", log);
    require(std::ranges::find(problems, logged) != problems.end());
  } catch (const ArgumentError&) {
    require(bytes.find('=') !=
            std::string_view::npos);  // Only a field can make a mistyped problem.
  }
}

}  // namespace

void fuzz(std::string_view bytes) {
  fuzz_as_file(bytes);
  fuzz_as_other_output(bytes);
}

}  // namespace faltung::testing
