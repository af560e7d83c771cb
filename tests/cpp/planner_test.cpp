// The policy, the plan cache and the workspace, with solvers that compute nothing.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <future>

#include "core/backend.hpp"
#include "core/text.hpp"
#include "faltung/faltung.hpp"

namespace faltung::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::StartsWith;
using ::testing::ThrowsMessage;

struct Sham {
  std::string name;
  double cost = 1;
  Traits traits;
  std::size_t workspace_size = 0;

  operator Solver() const {
    const Executable executable{[](const Operands&, std::byte*, const Context&) {}, workspace_size};
    const Candidate candidate{.traits = traits, .cost = cost, .build = [=] { return executable; }};
    return {.name = name,
            .kind = traits.vendor ? Solver::Kind::vendor : Solver::Kind::own,
            .offer = [=](const Request&) { return Offer{{candidate}}; }};
  }
};

/// Refuses blocks past a size, and counts those that are out.
struct TightAllocator final : Allocator {
  explicit TightAllocator(std::size_t limit) : limit(limit) {}

  void* allocate(std::size_t bytes, Device device, void* stream) override {
    if (bytes > limit) return nullptr;
    ++lent;
    return backend_of(device).allocate(bytes, device, stream);
  }
  void deallocate(void* block, Device device, void* stream) noexcept override {
    --lent;
    backend_of(device).deallocate(block, device, stream);
  }

  std::size_t limit;
  int lent = 0;
};

Problem sequence(int length = 4) {
  return parse_problem(concat("forward f32 kernel=1 in=", length, " out=", length));
}

TEST(Planner, TakesTheCheapestThatThePolicyAllows) {
  Planner planner({Sham{"plain", 6}, Sham{"hungry", 5, {}, 100},
                   Sham{"atomic", 4, {.deterministic = false}},
                   Sham{"winograd", 3, {.transform = true}}, Sham{"vendor", 2, {.vendor = true}},
                   Sham{"tf32", 1, {.tf32 = true}}});
  Policy policy{.search = Search::estimate, .math = {.tf32 = true}};
  const auto choice = [&] { return planner.plan(sequence(), Device::cpu(), policy)->recipe(); };
  EXPECT_EQ(choice(), "tf32");
  policy.math.tf32 = false;
  EXPECT_EQ(choice(), "vendor");
  policy.vendor = false;
  EXPECT_EQ(choice(), "winograd");
  policy.math.transforms = false;
  EXPECT_EQ(choice(), "atomic");
  policy.deterministic = true;
  policy.max_workspace = 100;
  EXPECT_EQ(choice(), "hungry");
  policy.max_workspace = 99;
  EXPECT_EQ(choice(), "plain");
  policy = {.search = Search::estimate, .solvers = "pl*, a?omic"};
  EXPECT_EQ(choice(), "atomic");
}

TEST(Planner, GivesEverySolversReasonWhenNoneIsLeft) {
  const Solver broken{.name = "broken",
                      .offer = [](const Request&) -> Offer { throw Error("no library"); }};
  Planner planner({Sham{"a", 1, {.tf32 = true}}, Sham{"b", 1, {}, 9}, broken});
  EXPECT_THAT([&] { planner.plan(sequence(), Device::cpu(), {.max_workspace = 8}); },
              ThrowsMessage<Error>(AllOf(HasSubstr(to_string(sequence())),
                                         HasSubstr("a: the policy does not allow TF32"),
                                         HasSubstr("b: no candidate could be built within a "
                                                   "workspace of 8 bytes"),
                                         HasSubstr("broken: no library"))));
}

TEST(Planner, DropsThePlanThatWasUsedLongestAgo) {
  Planner planner({Sham{"a"}}, /*capacity=*/2);
  const auto plan = [&](int length) { return planner.plan(sequence(length), Device::cpu()); };
  const auto first = plan(1);
  const auto second = plan(2);
  EXPECT_EQ(plan(1), first);
  plan(3);
  EXPECT_EQ(planner.cached_plans(), 2);
  EXPECT_EQ(plan(1), first);
  EXPECT_NE(plan(2), second);
  planner.clear();
  EXPECT_EQ(planner.cached_plans(), 0);
}

TEST(Planner, BuildsItsCandidatesAtTheSameTime) {
  std::atomic<int> started = 0;
  std::promise<void> both_started;
  const auto build = [&, both = both_started.get_future().share()] {
    if (++started == 2) both_started.set_value();
    EXPECT_EQ(both.wait_for(std::chrono::minutes(1)), std::future_status::ready);
    return Executable{[](const Operands&, std::byte*, const Context&) {}};
  };
  const Offer offer{{{.recipe = "a", .build = build}, {.recipe = "b", .build = build}}};
  Planner({{.name = "slow", .offer = [&](const Request&) { return offer; }}})
      .plan(sequence(), Device::cpu());
  EXPECT_EQ(started, 2);
}

TEST(Planner, RunningOutOfMemoryWhileTimingSkipsTheCandidateOrTheTiming) {
  const auto choice = [](std::size_t limit) {
    TightAllocator allocator(limit);
    Planner planner({Sham{"hungry", 1, {}, 1 << 20}, Sham{"frugal", 2}});
    const auto plan = planner.plan(sequence(), Device::cpu(), {}, {.allocator = &allocator});
    EXPECT_EQ(allocator.lent, 0);
    return plan->recipe();
  };
  EXPECT_EQ(choice(1000), "frugal");
  EXPECT_EQ(choice(0), "hungry");  // By its estimate.
}

TEST(Planner, ACallWithNoRoomForItsWorkspaceSaysSo) {
  TightAllocator allocator(0);
  Planner planner({Sham{"hungry", 1, {}, 64}});
  const std::array<float, 3> values{};
  const auto view = [&](int i) { return Tensor::view(&values.at(i), {1, 1, 1}); };
  const Execution execution{.context = {.allocator = &allocator}, .planner = &planner};
  EXPECT_THAT([&] { conv({.x = view(0), .w = view(1), .y = view(2)}, {}, execution); },
              ThrowsMessage<OutOfMemoryError>("could not allocate 64 bytes on cpu"));
}

TEST(Plan, ChecksItsPointersAndWorkspace) {
  const auto plan = Planner({Sham{"a", 1, {}, 64}}).plan(sequence(), Device::cpu());
  const Buffer buffer(256, Device::cpu(), {});
  std::byte* const p = buffer.bytes().data();
  const auto refuses = [&](Operands operands, std::span<std::byte> workspace, const char* start) {
    EXPECT_THAT([&] { plan->run(operands, workspace); },
                ThrowsMessage<ArgumentError>(StartsWith(start)));
  };
  plan->run({p, p, p}, {p, 64});
  refuses({p, nullptr, p}, {p, 64}, "w: expected a pointer, got null");
  refuses({p, p, p + 4}, {p, 64}, "y: expected an address aligned to 16 bytes");
  refuses({p, p, p}, {p, 63}, "workspace: expected 64 bytes, got 63");
  refuses({p, p, p}, {p + 16, 64}, "workspace: expected an address aligned to 64 bytes");
}

TEST(Plan, GivesItsSolverTheCallersContext) {
  Context seen;
  const Executable spy{[&](const Operands&, std::byte*, const Context& given) { seen = given; }};
  alignas(Layout::kFullAlignment) std::array<float, 4> values{};
  void* const p = values.data();
  Plan(sequence(), Device::cpu(), {}, spy).run({p, p, p}, {}, {.stream = p, .threads = 3});
  EXPECT_EQ(seen.stream, p);
  EXPECT_EQ(seen.threads, 3);
}

}  // namespace
}  // namespace faltung::testing
