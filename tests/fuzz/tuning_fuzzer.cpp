// Any bytes are either skipped as a tuning result, or give one that is written and read back whole.
#include "fuzzer.hpp"
#include "plan/tuning.hpp"

void faltung::testing::fuzz(std::string_view bytes) {
  if (const auto tuning = parse_tuning(bytes)) require(parse_tuning(to_string(*tuning)) == tuning);
}
