// A bad argument is named in the error, and no output is touched.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <limits>

#include "faltung/faltung.hpp"
#include "harness/array.hpp"

namespace faltung::testing {
namespace {

constexpr std::int64_t kHuge = std::numeric_limits<std::int64_t>::max();

class BadInput : public ::testing::Test {
 protected:
  static constexpr double kUntouched = 42;

  void expect_refusal(const std::function<void()>& call, const std::string& start) const {
    EXPECT_THAT(call, ::testing::ThrowsMessage<ArgumentError>(::testing::StartsWith(start)));
    for (const Array* output : {&y, &dx, &dw, &db}) {
      EXPECT_THAT(output->values, ::testing::Each(kUntouched)) << start;
    }
  }

  /// All three operations refuse these options.
  void refuses(const ConvOptions& options, const std::string& start) const {
    expect_refusal([&] { conv(forward, options); }, start);
    expect_refusal([&] { conv_backward(backward, options); }, start);
    expect_refusal([&] { conv_double_backward(second, options); }, start);
  }

  /// A call that is sound but for this one tensor.
  template <class Tensors>
  void refuses(Tensor Tensors::* member, const Tensor& tensor, const std::string& start) const {
    Tensors tensors = std::get<const Tensors&>(std::tie(forward, backward, second));
    tensors.*member = tensor;
    expect_refusal([&] { call(tensors); }, start);
  }

  static void call(const ConvTensors& tensors) { conv(tensors); }
  static void call(const BackwardTensors& tensors) { conv_backward(tensors); }
  static void call(const DoubleBackwardTensors& tensors) { conv_double_backward(tensors); }

  template <class Field>
  static Tensor with(Tensor tensor, Field Tensor::* field, std::type_identity_t<Field> value) {
    tensor.*field = std::move(value);
    return tensor;
  }

  Array x = Array::filled({2, 4, 5, 5}, 1);
  Array w = Array::filled({6, 4, 3, 3}, 1);
  Array dy = Array::filled({2, 6, 3, 3}, 1);
  Array y = Array::filled(dy.sizes, kUntouched);
  Array dx = Array::filled(x.sizes, kUntouched);
  Array dw = Array::filled(w.sizes, kUntouched);
  Array db = Array::filled({6}, kUntouched);
  const ConvTensors forward{.x = x, .w = w, .y = y};
  const BackwardTensors backward{.x = x, .w = w, .dy = dy, .dx = dx, .dw = dw, .db = db};
  const DoubleBackwardTensors second{
      .x = x, .w = w, .dy = dy, .ddx = x, .ddw = w, .ddy = y, .dx = dx, .dw = dw};
};

TEST_F(BadInput, TheUnchangedCallsAreSound) {
  call(forward);
  EXPECT_THAT(y.values, ::testing::Each(36));
  call(backward);
  EXPECT_THAT(db.values, ::testing::Each(18));
  call(second);
  EXPECT_THAT(y.values, ::testing::Each(72));
}

TEST_F(BadInput, Options) {
  refuses({.groups = 3}, "groups: expected a divisor of x's 4 channels, got 3");
  refuses({.groups = 4}, "groups: expected a divisor of w's 6 channels, got 4");
  refuses({.groups = 2}, "x: expected 8 channels, for w of sizes [6, 4, 3, 3] and groups=2, got 4");
  refuses({.groups = 0}, "groups: expected at least 1, got 0");
  refuses({.stride = {1, 0}}, "stride: expected at least 1, got 0");
  refuses({.stride = {1, 1, 1}}, "stride: expected one value or one for each of 2 spatial axes");
  refuses({.dilation = -1}, "dilation: expected at least 1, got -1");
  refuses({.dilation = 3}, "w: expected a kernel that spans at most the padded input's 5");
  refuses({.padding = Padding(0, -1)}, "padding: expected at least 0, got -1");
  refuses({.output_padding = 1}, "output_padding: expected 0 unless");
  expect_refusal([] { const Padding padding("full"); }, R"(padding: expected "valid", "same")");
}

TEST_F(BadInput, OptionsThatWouldOverflow) {
  for (const std::int64_t count : {kHuge, kHuge - 1, kHuge / 2 + 1, kHuge / 8}) {
    refuses({.padding = count}, "padding: expected");
    refuses({.dilation = count}, "dilation: expected");
    refuses({.groups = count}, "groups: expected");
  }
  refuses({.stride = kHuge}, "stride: expected at most 2^60");
}

TEST_F(BadInput, TransposedOptions) {
  const auto call = [&](const ConvOptions& options) {
    return [=, this] { conv_transpose({.x = dy, .w = w, .y = dx}, options); };
  };
  expect_refusal(call({.output_padding = 1}), "output_padding: expected less than the stride (1)");
  expect_refusal(call({.stride = 2, .padding = "same", .output_padding = 1}),
                 "output_padding: expected 0 with");
  expect_refusal(call({.padding = 3}), "padding: expected less than the output's 5 positions");
  expect_refusal(call({.stride = kHuge / 8}), "stride: expected a value that keeps sizes within");
}

TEST_F(BadInput, Sizes) {
  refuses(&BackwardTensors::dy, Array::filled({2, 6, 3, 4}),
          "dy: expected sizes [2, 6, 3, 3], got [2, 6, 3, 4]");
  refuses(&BackwardTensors::db, Array::filled({5}), "db: expected sizes [6], got [5]");
  refuses(&BackwardTensors::dw, Array::filled({6, 4, 3}), "dw: expected sizes [6, 4, 3, 3]");
  refuses(&DoubleBackwardTensors::ddx, dy, "ddx: expected sizes [2, 4, 5, 5]");
  refuses(&ConvTensors::bias, Array::filled({1, 6}), "bias: expected sizes [6]");
  refuses(&ConvTensors::x, Array::filled({4, 5}), "x: expected 3 to 5 axes");
  refuses(&ConvTensors::w, Array::filled({6, 4, 6, 3}), "w: expected a kernel that spans at most");
  refuses(&ConvTensors::w, Array::filled({6, 4, 0, 3}), "w: expected at least one tap");
}

TEST_F(BadInput, MissingOrMalformedTensors) {
  refuses(&ConvTensors::w, {}, "w: expected a tensor, got none");
  refuses(&BackwardTensors::x, {}, "x: expected a tensor, to compute dw, got none");
  refuses(&DoubleBackwardTensors::dy, {}, "dy: expected a tensor, to compute dx from ddw");
  refuses(&ConvTensors::x, with(x, &Tensor::data, nullptr), "x: expected a pointer");
  refuses(&ConvTensors::x, with(x, &Tensor::strides, {1}), "x: expected 4 strides");
  refuses(&ConvTensors::x, with(x, &Tensor::sizes, {2, 4, -5, 5}), "x: expected sizes of at least");
  refuses(&ConvTensors::x, with(x, &Tensor::strides, {kHuge, 25, 5, 1}),
          "x: expected a tensor within 2^60 bytes");
}

TEST_F(BadInput, MixedDtypesOrDevices) {
  refuses(&ConvTensors::w, with(w, &Tensor::dtype, DType::f32),
          "w: expected dtype f64, as x has, got f32");
  refuses(&BackwardTensors::db, with(db, &Tensor::device, Device::cuda(1)),
          "db: expected device cpu, as x has, got cuda:1");
}

TEST_F(BadInput, OutputsThatOverlap) {
  const std::string own = ": expected an output with memory of its own, got one that overlaps ";
  refuses(&BackwardTensors::x, dx, "dx" + own + "x");
  refuses(&BackwardTensors::db, with(db, &Tensor::data, &dw.values[100]), "dw" + own + "db");
  refuses(&ConvTensors::bias, with(db, &Tensor::data, &y.values[102]), "y" + own + "bias");
  refuses(&ConvTensors::y, with(y, &Tensor::strides, {54, 9, 2, 1}),
          "y: expected an output whose elements do not overlap");
}

TEST_F(BadInput, NoOutputIsWrittenUntilEveryPassHasAPlan) {
  // This solver takes the input gradient, which comes first, but not the weight's.
  const Execution execution{.policy = {.solvers = "cpu.gemm"}};
  EXPECT_THAT([&] { conv_backward(backward, {}, execution); },
              ::testing::ThrowsMessage<Error>(::testing::StartsWith("no solver can run \"weight")));
  EXPECT_THAT(dx.values, ::testing::Each(kUntouched));
}

TEST_F(BadInput, Moments) {
  const Array moments = Array::filled({2, 6});
  const auto member = &ConvTensors::moments;
  refuses(member, Array::filled({6, 2}), "moments: expected sizes [2, 6]");
  refuses(member, with(moments, &Tensor::dtype, DType::f32), "moments: expected f64 on cpu");
  refuses(member, with(moments, &Tensor::strides, {1, 2}), "moments: expected adjacent elements");
  refuses(member, with(moments, &Tensor::data, forward.y.data), "moments: expected an output with");
  expect_refusal([&] { conv({.x = x, .w = w, .y = y, .moments = moments}, {.accumulate = true}); },
                 "moments: expected none when accumulating");
}

TEST_F(BadInput, Prologue) {
  const Array affine = Array::filled({2, 4});
  const Array other = Array::filled({2, 2, 4});
  refuses(&ConvTensors::affine, Array::filled({2, 6}), "affine: expected sizes [2, 4]");
  refuses(&ConvTensors::affine, Array::filled({2, 3, 4}), "affine: expected sizes [2, 2, 4]");
  refuses(&ConvTensors::affine, with(affine, &Tensor::data, forward.y.data),
          "y: expected an output");
  refuses(&BackwardTensors::affine, affine, "daffine: expected one with both affine and dx");
  refuses(&BackwardTensors::daffine, affine, "daffine: expected one with both affine and dx");
  expect_refusal(
      [&] {
        conv_backward({.x = x, .w = w, .dy = dy, .dx = dx, .affine = affine, .daffine = other});
      },
      "daffine: expected sizes [2, 4]");
  expect_refusal([&] { conv_backward({.w = w, .dy = dy, .dx = dx}, {.prologue = "relu"}); },
                 "x: expected a tensor, to compute the prologue");
  expect_refusal([&] { conv_transpose({.x = dy, .w = w, .y = dx}, {.prologue = "relu"}); },
                 "prologue: expected none for a transposed convolution");
  expect_refusal([&] { conv_backward(backward, {.accumulate = true, .prologue = "relu"}); },
                 "prologue: expected none in a data pass that accumulates");
  expect_refusal([&] { conv_double_backward(second, {.prologue = "relu"}); },
                 "prologue: expected none in the double backward");
}

}  // namespace
}  // namespace faltung::testing
