// The policy, the plan cache and the workspace, with solvers that compute nothing.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <future>

#include "backends/backend.hpp"
#include "faltung/faltung.hpp"
#include "planner/offers/offers.hpp"
#include "support/process.hpp"
#include "support/text.hpp"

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
    largest = std::max(largest, bytes);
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
  std::size_t largest = 0;  ///< That was asked for.
};

Problem sequence(int length = 4) {
  return parse_problem(concat("forward f32 kernel=1 in=", length, " out=", length));
}

TEST(Planner, TakesTheCheapestThatThePolicyAllows) {
  Planner planner({Sham{"plain", 6}, Sham{"hungry", 5, {}, 100},
                   Sham{"atomic", 4, {.deterministic = false}},
                   Sham{"winograd", 3, {.transform = true}}, Sham{"vendor", 2, {.vendor = true}},
                   Sham{"tf32", 1, {.tf32 = true}}});
  Policy policy{.search = Search::estimate, .math = {.tf32 = true, .transforms = true}};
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
  const Solver broken{.name = "broken", .offer = [](const Request&) -> Offer {
                        throw UnsupportedError("no library");
                      }};
  Planner planner({Sham{"a", 1, {.tf32 = true}}, Sham{"b", 1, {}, 9}, broken});
  EXPECT_THAT([&] { planner.plan(sequence(), Device::cpu(), {.max_workspace = 8}); },
              ThrowsMessage<UnsupportedError>(AllOf(
                  HasSubstr(to_string(sequence())), HasSubstr("a: the policy does not allow TF32"),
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
  if (share_of_cores() < 2) GTEST_SKIP() << "there is one core";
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

TEST(Planner, ACallWithNoRoomForItsWorkspacePlansAgainWithLess) {
  TightAllocator allocator(100);
  std::size_t ran_with = 1;
  const auto solver = [&](std::size_t workspace_size) {
    const auto run = [&, workspace_size](const Operands&, std::byte*, const Context&) {
      ran_with = workspace_size;
    };
    const Candidate candidate{.cost = 1 / (1 + static_cast<double>(workspace_size)),
                              .build = [=] { return Executable{run, workspace_size}; }};
    return Solver{.name = concat(workspace_size),
                  .offer = [=](const Request&) { return Offer{{candidate}}; }};
  };
  Planner planner({solver(0), solver(64), solver(1 << 10), solver(1 << 20)});
  const std::array<float, 3> values{};
  const auto view = [&](int i) { return Tensor::view(&values.at(i), {1, 1, 1}); };
  for (const std::size_t room : {100, 0, 1 << 20}) {
    allocator.limit = room;
    conv({.x = view(0), .w = view(1), .y = view(2)}, {},
         {{.search = Search::estimate}, {.allocator = &allocator}, &planner});
    EXPECT_EQ(ran_with, room == 100 ? 64 : room);
  }
  allocator.limit = 100;
  const Execution fixed_bits{{.deterministic = true}, {.allocator = &allocator}, &planner};
  EXPECT_THROW(conv({.x = view(0), .w = view(1), .y = view(2)}, {}, fixed_bits), OutOfMemoryError);
}

TEST(Planner, TuningAViewTakesMemoryForItsElementsAlone) {
  for (const char* text :
       {"forward f32 c=8 k=8 in=64x64 out=62x62 kernel=3 x=288000000,36000000,6000,1",
        "data f32 n=4 c=8 k=8 in=64x64 out=62x62 kernel=3 x=-90000000,1,48000,8",
        "weight bf16 c=8 k=8 in=64 out=62 kernel=3 y=0,1,1000000 bias=y bias_stride=9999999"}) {
    TightAllocator allocator(SIZE_MAX);
    const Problem problem = parse_problem(text);
    EXPECT_EQ(Planner().plan(problem, Device::cpu(), {}, {.allocator = &allocator})->problem(),
              problem);
    EXPECT_GT(allocator.largest, 0) << "nothing was timed for " << text;
    EXPECT_LT(allocator.largest, 1 << 20) << text;
  }
}

TEST(Planner, EstimatesFollowTheProductsThatMeetNoPadding) {
  const auto cost = [](const char* text) {
    const auto candidates = ranked(Planner().explain(parse_problem(text), Device::cpu()));
    EXPECT_THAT(candidates.front().recipe, StartsWith("cpu.gemm")) << text;
    return candidates.front().cost;
  };
  const double plain = cost("forward f32 in=65635 out=100 kernel=65536");
  EXPECT_LT(cost("data f32 in=65635 out=100 kernel=65536"), 10 * plain);
  EXPECT_LT(cost("forward f32 in=100 out=65635 kernel=65536 pad=65535"), 10 * plain);
  EXPECT_LT(cost("forward f32 in=2097251 out=100 kernel=2097152"), 2 * 32 * plain);
}

TEST(Planner, AFaultOfASolverWarnsOnceAndARefusalNever) {
  const auto failing = [](const char* name, auto error) {
    return Solver{.name = name, .offer = [=](const Request&) -> Offer { throw error; }};
  };
  Planner planner({failing("faulty", Error("a bug")),
                   failing("absent", UnsupportedError("no library")), Sham{"a"}});
  ::testing::internal::CaptureStderr();
  planner.plan(sequence(1), Device::cpu());
  planner.plan(sequence(100), Device::cpu());
  EXPECT_THAT(::testing::internal::GetCapturedStderr(),
              ::testing::MatchesRegex("# faltung warning: skipping faulty[^\n]*a bug\n"));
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
