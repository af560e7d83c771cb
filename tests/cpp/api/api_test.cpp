// The C++ functions against the definition, written out here apart from the library's reference.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <bitset>

#include "faltung/faltung.hpp"
#include "harness/array.hpp"

namespace faltung::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using Values = std::vector<double>;

const Execution kUntimed{.policy = {.search = Search::estimate}};

/// A grouped, strided, dilated and unevenly padded sequence layer, transposed or not.
class Layer : public ::testing::TestWithParam<std::tuple<bool, bool>> {
 protected:
  static constexpr int kBatch = 2, kGroups = 2, kTaps = 3, kStride = 2, kDilation = 3, kPad = 4;
  static constexpr int kFineChannels = 3, kFineLength = 12, kCoarseChannels = 2, kCoarseLength = 6;

  /// Calls `visit` with the places, in x, w and y, of each term of the sum.
  void for_each_term(const std::function<void(int, int, int)>& visit) const {
    for (int row = 0; row < kBatch * kGroups * kCoarseChannels; ++row) {
      const int filter = row % (kGroups * kCoarseChannels);
      for (int term = 0; term < kFineChannels * kTaps * kCoarseLength; ++term) {
        const int c = term % kFineChannels;
        const int r = term / kFineChannels % kTaps;
        const int o = term / kFineChannels / kTaps;
        const int i = o * kStride + r * kDilation - kPad;
        if (i < 0 || i >= kFineLength) continue;
        const int fine = (row / kCoarseChannels * kFineChannels + c) * kFineLength + i;
        const int coarse = row * kCoarseLength + o;
        visit(transposed ? coarse : fine, (filter * kFineChannels + c) * kTaps + r,
              transposed ? fine : coarse);
      }
    }
  }

  [[nodiscard]] std::size_t channel_of(std::size_t place) const {
    return place / y_sizes[2] % y_sizes[1];
  }
  Array draw(const Dims& sizes) { return Array::drawn(sizes, engine); }
  /// What an output holds before a call, and what the call's sums should start from.
  std::pair<Array, Values> output(const Dims& sizes) {
    const Array before = accumulate ? draw(sizes) : Array::filled(sizes);
    return {before, accumulate ? before.values : Array::filled(sizes, 0).values};
  }
  static Tensor given_if(bool given, const Array& array) { return given ? array : Tensor(); }

  std::mt19937 engine{1};
  const bool transposed = std::get<0>(GetParam());
  const bool accumulate = std::get<1>(GetParam());
  const ConvOptions options{.stride = kStride,
                            .padding = Padding(kPad, 1),
                            .dilation = kDilation,
                            .groups = kGroups,
                            .transposed = transposed,
                            .accumulate = accumulate};
  const Dims fine_sizes{kBatch, kGroups * kFineChannels, kFineLength};
  const Dims coarse_sizes{kBatch, kGroups * kCoarseChannels, kCoarseLength};
  const Dims y_sizes = transposed ? fine_sizes : coarse_sizes;
  const Array x = draw(transposed ? coarse_sizes : fine_sizes);
  const Array w = draw({coarse_sizes[1], kFineChannels, kTaps});
  const Array dy = draw(y_sizes);
};

TEST_P(Layer, Forward) {
  EXPECT_EQ(conv_output_sizes(x.sizes, w.sizes, options), y_sizes);
  const Array bias = draw({y_sizes[1]});
  for (const bool biased : {false, true}) {
    auto [y, expected] = output(y_sizes);
    for_each_term(
        [&, &sums = expected](int i, int j, int k) { sums[k] += x.values[i] * w.values[j]; });
    for (std::size_t k = 0; k < expected.size() && biased; ++k)
      expected[k] += bias.values[channel_of(k)];
    conv({.x = x, .w = w, .bias = given_if(biased, bias), .y = y}, options);
    EXPECT_EQ(y.values, expected);
  }
}

TEST_P(Layer, BackwardWithAnySubsetWantedAndOnlyTheInputsThatItNeeds) {
  for (unsigned subset = 0; subset < 8; ++subset) {
    const std::bitset<3> wants(subset);
    SCOPED_TRACE(wants);
    auto dx = output(x.sizes);
    auto dw = output(w.sizes);
    auto db = output({y_sizes[1]});
    for_each_term([&](int i, int j, int k) {
      dx.second[i] += dy.values[k] * w.values[j];
      dw.second[j] += dy.values[k] * x.values[i];
    });
    for (std::size_t k = 0; k < dy.values.size(); ++k) db.second[channel_of(k)] += dy.values[k];

    conv_backward({.x = given_if(wants[1], x),
                   .w = given_if(wants[0], w),
                   .dy = dy,
                   .dx = given_if(wants[0], dx.first),
                   .dw = given_if(wants[1], dw.first),
                   .db = given_if(wants[2], db.first)},
                  options, kUntimed);
    const std::array results{dx, dw, db};
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (!wants[i]) continue;
      EXPECT_EQ(results[i].first.values, results[i].second) << i;
    }
  }
}

TEST_P(Layer, DoubleBackwardWithAnySubsetPresentAndWanted) {
  for (unsigned subsets = 0; subsets < 64; ++subsets) {
    const std::bitset<3> present(subsets / 8);
    const std::bitset<3> wants(subsets % 8);
    SCOPED_TRACE(present.to_string() + " present, " + wants.to_string() + " wanted");
    const auto arriving = [&](int which, const Dims& sizes) {
      return present[which] ? draw(sizes) : Array::filled(sizes, 0);
    };
    const Array ddx = arriving(0, x.sizes);
    const Array ddw = arriving(1, w.sizes);
    const Array ddb = arriving(2, {y_sizes[1]});
    auto ddy = output(y_sizes);
    auto dx = output(x.sizes);
    auto dw = output(w.sizes);
    for_each_term([&](int i, int j, int k) {
      ddy.second[k] += ddx.values[i] * w.values[j] + x.values[i] * ddw.values[j];
      dx.second[i] += dy.values[k] * ddw.values[j];
      dw.second[j] += dy.values[k] * ddx.values[i];
    });
    for (std::size_t k = 0; k < dy.values.size(); ++k) ddy.second[k] += ddb.values[channel_of(k)];

    conv_double_backward({.x = x,
                          .w = w,
                          .dy = dy,
                          .ddx = given_if(present[0], ddx),
                          .ddw = given_if(present[1], ddw),
                          .ddb = given_if(present[2], ddb),
                          .ddy = given_if(wants[0], ddy.first),
                          .dx = given_if(wants[1], dx.first),
                          .dw = given_if(wants[2], dw.first)},
                         options, kUntimed);
    const std::array results{ddy, dx, dw};
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (!wants[i]) continue;
      EXPECT_EQ(results[i].first.values, results[i].second) << i;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Api, Layer, ::testing::Combine(::testing::Bool(), ::testing::Bool()),
                         [](const auto& test) {
                           return std::string(std::get<0>(test.param) ? "transposed" : "plain") +
                                  (std::get<1>(test.param) ? "_accumulating" : "");
                         });

/// With taps that are powers of ten, each result's digits show which inputs its window held.
Values sequence(const Values& x, const Values& w, const ConvOptions& options) {
  const Array input{{1, 1, std::ssize(x)}, x};
  const Array weight{{1, 1, std::ssize(w)}, w};
  const Array y = Array::filled(conv_output_sizes(input.sizes, weight.sizes, options));
  (options.transposed ? conv_transpose({.x = input, .w = weight, .y = y}, options)
                      : conv({.x = input, .w = weight, .y = y}, options));
  return y.values;
}

TEST(Api, PaddingWords) {
  const Values x{1, 2, 3, 4};
  const Values w{100, 10, 1};
  EXPECT_THAT(sequence(x, w, {.padding = "valid"}), ElementsAre(123, 234));
  EXPECT_THAT(sequence(x, w, {.padding = "SAME"}), ElementsAre(12, 123, 234, 340));
  EXPECT_THAT(sequence(x, {10, 1}, {.padding = "same"}), ElementsAre(12, 23, 34, 40));
  EXPECT_THAT(sequence(x, w, {.stride = 2, .padding = "same"}), ElementsAre(123, 340));
  EXPECT_THAT(sequence(x, w, {.padding = "Causal"}), ElementsAre(1, 12, 123, 234));
  EXPECT_THAT(sequence(x, w, {.padding = "causal", .dilation = 2}), ElementsAre(1, 2, 13, 24));
  EXPECT_THAT(sequence(x, w, {.padding = Padding(0, 3)}), ElementsAre(123, 234, 340, 400, 0));
}

TEST(Api, TransposedPaddingWordsAndOutputPadding) {
  const Values x{1, 2};
  const Values w{1, 10, 100, 1000};
  const auto spread = [&](Padding padding, int stride, int extra = 0) {
    return sequence(
        x, w, {.stride = stride, .padding = padding, .transposed = true, .output_padding = extra});
  };
  EXPECT_THAT(spread("valid", 2), ElementsAre(1, 10, 102, 1020, 200, 2000));
  EXPECT_THAT(spread("same", 2), ElementsAre(10, 102, 1020, 200));
  EXPECT_THAT(spread("causal", 2), ElementsAre(1, 10, 102, 1020));
  EXPECT_THAT(spread("same", 5), ElementsAre(1, 10, 100, 1000, 0, 2, 20, 200, 2000, 0));
  EXPECT_THAT(spread(2, 2, 1), ElementsAre(102, 1020, 200));
}

TEST(Api, EachAxisHasItsOwnPadding) {
  const ConvOptions video{.stride = {1, 2, 1}, .padding = {"causal", "same", Padding(0, 1)}};
  EXPECT_EQ(conv_output_sizes({2, 3, 5, 7, 9}, {4, 3, 3, 3, 3}, video), (Dims{2, 4, 5, 4, 8}));
}

TEST(Api, EachAxisHasItsOwnPaddingMode) {
  const std::vector<float> x{1, 2, 3, 4};
  const float w = 1;
  std::vector<float> y(9);
  conv({.x = Tensor::view(x.data(), {1, 1, 2, 2}),
        .w = Tensor::view(&w, {1, 1, 1, 1}),
        .y = Tensor::view(y.data(), {1, 1, 3, 3})},
       {.padding = {Padding(1, 0), Padding(0, 1)},
        .padding_mode = {PaddingMode::zeros, PaddingMode::circular}});
  EXPECT_EQ(y, (std::vector<float>{0, 0, 0, 1, 2, 1, 3, 4, 3}));
}

TEST(Api, ClearingThePlannerReachesTheCallsThatWereKept) {
  const float x = 2;
  float y = 0;
  for (int round = 0; round < 2; ++round) {
    Planner::global().clear();
    conv({.x = Tensor::view(&x, {1, 1, 1}),
          .w = Tensor::view(&x, {1, 1, 1}),
          .y = Tensor::view(&y, {1, 1, 1})});
    EXPECT_EQ(Planner::global().cached_plans(), 1);
  }
}

TEST(Api, AnEmptyBatchGivesZeroWeightAndBiasGradients) {
  const Array x = Array::filled({0, 2, 5});
  const Array dy = Array::filled({0, 3, 3});
  const Array w = Array::filled({3, 2, 3}, 1);
  const Array dw = Array::filled(w.sizes);
  const Array db = Array::filled({3});
  conv({.x = x, .w = w, .y = dy});
  conv_backward({.x = x, .w = w, .dy = dy, .dx = x, .dw = dw, .db = db});
  EXPECT_THAT(dw.values, Each(0));
  EXPECT_THAT(db.values, Each(0));
}

TEST(Api, NoInputChannelsOrPositionsGiveTheBias) {
  const Array bias{{2}, {5, 7}};
  for (const Dims& sizes : {Dims{1, 0, 1}, Dims{1, 3, 0}}) {
    const Array y = Array::filled({1, 2, 2});
    conv({.x = Array::filled(sizes), .w = Array::filled({2, sizes[1], 1}, 1), .bias = bias, .y = y},
         {.padding = Padding(2 - sizes[2], 0)});
    EXPECT_THAT(y.values, ElementsAre(5, 5, 7, 7));
  }
}

TEST(Api, StridesMayBeNegativeOrZeroAndTensorsMayInterleave) {
  Values memory{1, NAN, 2, NAN, 3, NAN};
  const double tap = 10;
  const auto view = [](const double* data, std::int64_t length, std::int64_t stride) {
    Tensor tensor = Tensor::view(data, {1, 1, length});
    tensor.strides[2] = stride;
    return tensor;
  };
  conv({.x = view(&memory[4], 3, -2), .w = view(&tap, 2, 0), .y = view(&memory[1], 3, 2)},
       {.padding = "causal"});
  EXPECT_THAT(memory, ElementsAre(1, 30, 2, 50, 3, 30));
}

}  // namespace
}  // namespace faltung::testing
