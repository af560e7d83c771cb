// Any bytes are either skipped as a tuning result, or give one that is written and read back whole.
#include "fuzzer.hpp"
#include "planner/store/record.hpp"

void faltung::testing::fuzz(std::string_view bytes) {
  if (const auto record = parse_record(bytes)) require(parse_record(to_string(*record)) == record);
}
