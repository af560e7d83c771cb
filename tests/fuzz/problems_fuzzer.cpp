// Any bytes are either refused as a problem file, or give problems whose text parses back.
#include "cli/problem_file.hpp"
#include "fuzzer.hpp"

void faltung::testing::fuzz(std::string_view bytes) {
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
