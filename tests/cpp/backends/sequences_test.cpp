// What the conformance test leaves out of sequences: decoding, and the definition's own meaning.
#include <gmock/gmock.h>

#include "faltung/faltung.hpp"
#include "harness/conformance.hpp"
#include "harness/decoding.hpp"
#include "harness/environment.hpp"
#include "planner/offers/offers.hpp"
#include "support/text.hpp"

namespace faltung::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

class Decoding : public ::testing::TestWithParam<Device> {};

TEST_P(Decoding, FollowsTheWholeSequence) {
  if (const std::string why = unavailable(GetParam()); !why.empty()) GTEST_SKIP() << why;
  check_decoding(GetParam());
}

INSTANTIATE_TEST_SUITE_P(Conformance, Decoding, ::testing::Values(Device::cpu(), Device::cuda()),
                         [](const auto& test) { return test.index == 0 ? "cpu" : "cuda"; });

void check_joined(const std::string& text) {
  const Problem problem = parse_problem(text);
  std::vector<Candidate> candidates = ranked(Planner().explain(problem, Device::cpu(), {}));
  std::erase_if(candidates,
                [](const Candidate& each) { return !each.recipe.starts_with("join("); });
  EXPECT_GT(check_candidates(problem, Device::cpu(), candidates), 0) << text;
}

TEST(JoinedSegments, KeepTheirWindowsWhereTheStrideDoesNotDivideThePadding) {
  for (const char* pass : {"forward", "data", "weight"})
    check_joined(concat(pass, " f32 c=2 k=2 in=20 out=10 kernel=4 stride=2 pad=3 segments=4"));
}

TEST(JoinedSegments, LetNoNanIntoAGradientThroughTheirGaps) {
  for (const char* pass : {"data", "weight"}) {
    for (const char* layer : {
             "bf16 g=3 c=2 k=3 in=12 out=12 kernel=4 pad=3 segments=5 history=last",
             "f32 g=4 c=2 k=2 in=12 out=12 kernel=3 dilation=2 pad=4 segments=5 accumulate "
             "w=last@1",
             "f64 g=4 k=2 in=7x3 out=7x3 kernel=3 pad=2x1 segments=4 padding_mode=zeros,reflect",
             "f32 g=4 in=6x2x3 out=6x2x3 kernel=3 pad=2x1x1 segments=3 history=first "
             "padding_mode=zeros,replicate,circular",
         }) {
      check_joined(concat(pass, ' ', layer));
    }
  }
}

/// Two sequences with an empty one between them, whose results are worked out by hand.
class Sequences : public ::testing::TestWithParam<const char*> {
 protected:
  using Values = std::vector<double>;

  static Tensor rows(const Values& values, int64_t count = 1) {
    return Tensor::view(values.data(), {count, 1, std::ssize(values) / count});
  }

  Values x{1, 2, 3, 4}, w{100, 10, 1}, history{5, 6, 7, 7, 8, 9};
  std::vector<std::int32_t> offsets{0, 3, 3, 4};
  Tensor segments{offsets.data(), DType::i32, Device::cpu(), {4}, {1}};
  Execution execution{.policy = {.search = Search::estimate, .solvers = GetParam()}};
};

TEST_P(Sequences, EachHasItsOwnHistory) {
  const Values y(4), next(6);
  conv({.x = rows(x),
        .w = rows(w),
        .y = rows(y),
        .segments = segments,
        .history = rows(history, 3),
        .next_history = rows(next, 3)},
       {.padding = "causal"}, execution);
  EXPECT_THAT(y, ElementsAre(561, 612, 123, 894));
  EXPECT_THAT(next, ElementsAre(2, 3, 7, 7, 9, 4));
}

TEST_P(Sequences, GradientsGoBackThroughTheActivation) {
  const Values bias{-200}, dy{1, 2, 5, 3}, dx(4), dw(3), db(1), dhistory(6, 7);
  conv_backward({.x = rows(x),
                 .w = rows(w),
                 .dy = rows(dy),
                 .dx = rows(dx),
                 .dw = rows(dw),
                 .db = Tensor::view(db.data(), {1}),
                 .bias = Tensor::view(bias.data(), {1}),
                 .segments = segments,
                 .history = rows(history, 3),
                 .dhistory = rows(dhistory, 3)},
                {.padding = "causal", .activation = "relu"}, execution);
  // The third result is below zero, so its gradient of 5 goes nowhere.
  EXPECT_THAT(dx, ElementsAre(21, 2, 0, 3));
  EXPECT_THAT(dw, ElementsAre(5 + 12 + 24, 6 + 2 + 27, 1 + 4 + 12));
  EXPECT_THAT(db, ElementsAre(6));
  EXPECT_THAT(dhistory, ElementsAre(100, 210, 0, 0, 300, 30));
}

TEST_P(Sequences, BadInputIsNamedAndNothingIsWritten) {
  const Values y(4, 7);
  const auto expect = [&](const char* message, ConvTensors tensors, const ConvOptions& options) {
    tensors.x = rows(x);
    tensors.w = rows(w);
    tensors.y = rows(y);
    EXPECT_THAT([&] { conv(tensors, options, execution); },
                ThrowsMessage<ArgumentError>(HasSubstr(message)));
    EXPECT_THAT(y, ::testing::Each(7));
  };
  expect("history: expected sizes [1, 1, 2]", {.history = rows(history)}, {.padding = "causal"});
  expect("segments: expected none unless", {.segments = segments}, {.padding = "same"});
  expect("segments: expected none for a transposed", {.segments = segments},
         {.padding = "causal", .transposed = true});
  expect("segments: expected dtype i32", {.segments = Tensor::view(x.data(), {4})},
         {.padding = "causal"});
  offsets[2] = 2;
  expect("segments: expected offsets that never fall", {.segments = segments},
         {.padding = "causal"});
}

TEST_P(Sequences, AnEmptyPieceHasNoFirstPositionToReplicate) {
  const Tensor empty = Tensor::view(x.data(), {1, 1, 0});
  const Values next(2);
  const auto call = [&] {
    conv({.x = empty, .w = rows(w), .y = empty, .next_history = rows(next)},
         {.padding = "causal", .padding_mode = PaddingMode::replicate}, execution);
  };
  EXPECT_THAT(call, ThrowsMessage<ArgumentError>(HasSubstr("next_history: expected none")));
}

INSTANTIATE_TEST_SUITE_P(Cpu, Sequences,
                         ::testing::Values("cpu.reference", "cpu.causal", "cpu.gemm*"));

}  // namespace
}  // namespace faltung::testing
