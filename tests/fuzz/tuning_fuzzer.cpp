// Any bytes are either skipped as a tuning result, or give one that is written and read back whole.
// As a recipe's options, they do not spoil an option that follows them.
#include "backends/gpu/codegen/recipe.hpp"
#include "fuzzer.hpp"
#include "planner/offers/recipe.hpp"
#include "planner/store/record.hpp"

void faltung::testing::fuzz(std::string_view bytes) {
  if (const auto record = parse_record(bytes)) require(parse_record(to_string(*record)) == record);

  const std::string options = options_of(std::string(bytes));
  require(gpu::Recipe(options).text() == options);
  const gpu::Recipe pinned(options + ",tile=3x5");
  require(pinned.allows("tile", 5) && pinned.allows("tile", 3, 1) && !pinned.allows("tile", 3));
}
