#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "faltung/faltung.hpp"
#include "harness/problems.hpp"

namespace faltung::testing {
namespace {

TEST(ProblemText, EveryProblemParsesBack) {
  std::vector<Problem> problems = edge_cases();
  std::mt19937_64 engine(3);
  for (int i = 0; i < 3000; ++i) problems.push_back(random_problem(engine));
  for (const Problem& problem : problems) {
    ASSERT_TRUE(parse_problem(to_string(problem)) == problem) << to_string(problem);
  }
}

// Users' files hold this text, so it may be added to but never changed.
TEST(ProblemText, EveryFieldHasItsSpellingAndMeaning) {
  const Problem problem{.pass = Pass::weight,
                        .dtype = DType::bf16,
                        .batch = 2,
                        .groups = 3,
                        .in_channels = 4,
                        .out_channels = 5,
                        .axes = {Axis{}, {9, 4, 3, 2, 1, 0}, {10, 8, 2, 1, 3, 1}},
                        .x = {1080, 1, {0, 120, 12}},
                        .w = {24, 6, {0, 2, 1}, 4},
                        .y = {-500, 32, {0, 8, 1}},
                        .bias = Bias::x,
                        .bias_stride = 2,
                        .accumulate = true,
                        .bias_alignment = 1};
  const std::string text =
      "weight bf16 n=2 g=3 c=4 k=5 in=9x10 out=4x8 kernel=3x2 stride=2x1 dilation=1x3 pad=0x1 "
      "x=last w=first@4 y=-500,32,8,1 bias=x@1 bias_stride=2 accumulate";
  EXPECT_EQ(to_string(problem), text);
  EXPECT_TRUE(parse_problem(text) == problem);
}

TEST(ProblemText, CaseSpacingOrderAndDefaultsAreFree) {
  EXPECT_EQ(to_string(parse_problem("\tForward  F32 KERNEL = 3 out=6 X 6 in =8x 8 X=Last c= 2 ")),
            "forward f32 n=1 g=1 c=2 k=1 in=8x8 out=6x6 kernel=3x3 x=last w=first y=first");
}

TEST(ProblemText, SpellingsOfOneProblemMeet) {
  EXPECT_EQ(to_string(parse_problem("data f16 in=9x1 out=1x1 kernel=1 stride=4 dilation=7")),
            to_string(parse_problem("data f16 in=9 out=1 kernel=1 x=77,88,1")));
}

TEST(ProblemText, AMistakeIsNamed) {
  const std::string sound = "forward f32 in=8 out=6 kernel=3 ";
  for (const auto& [text, start] : std::initializer_list<std::pair<std::string, std::string>>{
           {"", "pass: expected forward, data, weight or backward"},
           {"forward int8", R"(dtype: expected f32, f64, bf16 or f16, got "int8")"},
           {"forward f32 in=8 out=6", "kernel: expected a value such as 7x7, got none"},
           {"forward f32 in=1x1x1x1", "in: expected one to three axes, got 4"},
           {sound + "n=2 n=3", "n: expected one value, got two"},
           {sound + "n=1.5", R"(n: expected a 64-bit integer, got "1.5")"},
           {sound + "n=99999999999999999999", "n: expected a 64-bit integer"},
           {sound + "stride=0", "stride: expected at least 1, got 0"},
           {sound + "x=1,2", "x: expected first, last or 3 strides"},
           {sound + "x=first@3", "alignment of x: expected a power of two"},
           {sound + "bias=x", "bias: expected none or y"},
           {sound + "padding=1", "problem: expected the fields"},
           {sound + "n=4000000000 c=4000000000", "x: expected a tensor within 2^60 bytes"}}) {
    EXPECT_THAT([text = text] { parse_problem(text); },
                ::testing::ThrowsMessage<ArgumentError>(::testing::StartsWith(start)));
  }
}

}  // namespace
}  // namespace faltung::testing
