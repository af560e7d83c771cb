#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdlib>
#include <memory>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "faltung/faltung.h"
#include "faltung/policy.hpp"

namespace faltung {
namespace {

/// A sequence of one channel, and the view of it.
struct Signal {
  std::vector<float> values;
  std::array<int64_t, 3> sizes{1, 1, static_cast<int64_t>(values.size())};
  faltung_tensor tensor = FALTUNG_TENSOR_INIT(values.data(), 3, sizes.data());
};

class CApi : public testing::Test {
 protected:
  CApi() {
    tensors.x = &x.tensor;
    tensors.w = &w.tensor;
    tensors.y = &y.tensor;
  }

  faltung_status run(int32_t operation = FALTUNG_FORWARD) {
    return faltung_run(operation, &tensors, &options, &policy, &context);
  }

  void expect_refusal(faltung_status status, const std::string& message) const {
    EXPECT_EQ(status, FALTUNG_BAD_ARGUMENT);
    EXPECT_EQ(std::string(faltung_last_error()).substr(0, message.size()), message);
    EXPECT_EQ(y.values, (std::vector<float>{7, 7, 7}));
  }

  Signal x{{1, 2, 3, 4}};
  Signal w{{1, 10}};
  Signal y{{7, 7, 7}};
  faltung_tensors tensors = FALTUNG_TENSORS_INIT;
  faltung_options options = FALTUNG_OPTIONS_INIT;
  faltung_policy policy = FALTUNG_POLICY_INIT;
  faltung_context context = FALTUNG_CONTEXT_INIT;
};

TEST_F(CApi, NullMeansTheDefaultsOfCpp) {
  ASSERT_EQ(faltung_run(FALTUNG_FORWARD, &tensors, nullptr, nullptr, nullptr), FALTUNG_OK);
  EXPECT_EQ(y.values, (std::vector<float>{21, 32, 43}));
  EXPECT_EQ(policy.max_workspace, Policy::kDefaultMaxWorkspace);
  EXPECT_EQ(policy.transforms, 0);
  EXPECT_EQ(policy.tf32, 0);
  EXPECT_EQ(policy.vendor, 1);
}

TEST_F(CApi, RunsBothDerivatives) {
  const Signal dy{{1, 1, 1}};
  const Signal dx{{0, 0, 0, 0}};
  const Signal dw{{0, 0}};
  tensors.y = nullptr;
  tensors.dy = &dy.tensor;
  tensors.dx = &dx.tensor;
  tensors.dw = &dw.tensor;
  ASSERT_EQ(run(FALTUNG_BACKWARD), FALTUNG_OK);
  EXPECT_EQ(dx.values, (std::vector<float>{1, 11, 11, 10}));
  EXPECT_EQ(dw.values, (std::vector<float>{6, 9}));

  const Signal ddw{{2, 0}};
  tensors.ddw = &ddw.tensor;
  tensors.ddy = &y.tensor;
  options.accumulate = 1;
  ASSERT_EQ(run(FALTUNG_DOUBLE_BACKWARD), FALTUNG_OK);
  EXPECT_EQ(y.values, (std::vector<float>{9, 11, 13}));
  EXPECT_EQ(dx.values, (std::vector<float>{3, 13, 13, 10}));
}

TEST_F(CApi, TakesStridesAndPadding) {
  const std::array<int64_t, 3> backwards{0, 0, -1};
  x.tensor.data = &x.values.back();
  x.tensor.strides = backwards.data();
  options.stride[0] = 2;
  options.padding_before[0] = 2;
  ASSERT_EQ(run(), FALTUNG_OK);
  EXPECT_EQ(y.values, (std::vector<float>{0, 34, 12}));

  options.padding_rule[0] = FALTUNG_PADDING_SAME;
  options.transposed = 1;
  std::array<int64_t, 3> sizes{};
  ASSERT_EQ(faltung_output_sizes(3, x.sizes.data(), w.sizes.data(), &options, sizes.data()),
            FALTUNG_OK);
  EXPECT_EQ(sizes, (std::array<int64_t, 3>{1, 1, 8}));
}

TEST_F(CApi, TakesPaddingModes) {
  const Signal wide{std::vector<float>(7)};
  tensors.y = &wide.tensor;
  options.padding_before[0] = options.padding_after[0] = 2;
  const std::vector<std::vector<float>> expected{{0, 10, 21, 32, 43, 4, 0},
                                                 {23, 12, 21, 32, 43, 34, 23},
                                                 {11, 11, 21, 32, 43, 44, 44},
                                                 {43, 14, 21, 32, 43, 14, 21}};
  for (const int mode : {FALTUNG_ZEROS, FALTUNG_REFLECT, FALTUNG_REPLICATE, FALTUNG_CIRCULAR}) {
    options.padding_mode[0] = mode;
    ASSERT_EQ(run(), FALTUNG_OK);
    EXPECT_EQ(wide.values, expected.at(mode));
  }
  options.transposed = 1;
  expect_refusal(run(), "padding_mode: expected zeros for a transposed convolution");
  options.padding_mode[0] = 4;
  expect_refusal(run(), "padding_mode: expected a constant from 0 to 3");
}

TEST_F(CApi, TakesAResidualAndAnActivation) {
  const Signal residual{{-25, 0, 1}};
  tensors.residual = &residual.tensor;
  options.activation = 7;
  expect_refusal(run(), "activation: expected a constant from 0 to 6");
  options.activation = FALTUNG_LEAKY_RELU;
  options.slope = 0.5;
  ASSERT_EQ(run(), FALTUNG_OK);
  EXPECT_EQ(y.values, (std::vector<float>{-2, 32, 44}));
}

TEST_F(CApi, GivesTheMoments) {
  std::array<float, 2> values{};
  const std::array<int64_t, 2> sizes{2, 1};
  const faltung_tensor moments = FALTUNG_TENSOR_INIT(values.data(), 2, sizes.data());
  tensors.moments = &moments;
  ASSERT_EQ(run(), FALTUNG_OK);
  EXPECT_EQ(y.values, (std::vector<float>{21, 32, 43}));
  EXPECT_FLOAT_EQ(values[0], 32);
  EXPECT_FLOAT_EQ(values[1], 242.0F / 3);
}

TEST_F(CApi, TakesAHistoryAndSegments) {
  Signal whole{{7, 7, 7, 7}};
  Signal history{{5, 6}};
  Signal next{{7, 7}};
  history.sizes = next.sizes = {2, 1, 1};
  std::array<int32_t, 3> offsets{0, 1, 4};
  const int64_t count = 3;
  faltung_tensor segments = FALTUNG_TENSOR_INIT(offsets.data(), 1, &count);
  segments.dtype = FALTUNG_I32;
  tensors.y = &whole.tensor;
  tensors.segments = &segments;
  tensors.history = &history.tensor;
  tensors.next_history = &next.tensor;
  options.padding_rule[0] = FALTUNG_PADDING_CAUSAL;
  ASSERT_EQ(run(), FALTUNG_OK);
  EXPECT_EQ(whole.values, (std::vector<float>{15, 26, 32, 43}));
  EXPECT_EQ(next.values, (std::vector<float>{1, 4}));
}

TEST_F(CApi, APlanIsMadeFromShapesAlone) {
  faltung_tensor x_shape = x.tensor;
  x_shape.data = nullptr;
  tensors.x = &x_shape;
  faltung_plan* plan = nullptr;
  ASSERT_EQ(faltung_plan_create(FALTUNG_FORWARD, &tensors, nullptr, nullptr, nullptr, &plan),
            FALTUNG_OK);
  expect_refusal(faltung_plan_run(plan, &tensors, nullptr, 0, nullptr), "x: expected a pointer");
  tensors.x = &x.tensor;
  EXPECT_EQ(faltung_plan_run(plan, &tensors, nullptr, 0, nullptr), FALTUNG_OK);
  EXPECT_EQ(y.values, (std::vector<float>{21, 32, 43}));
  faltung_plan_destroy(plan);
}

TEST_F(CApi, ACallThatComesAgainIsStillChecked) {
  ASSERT_EQ(run(), FALTUNG_OK);
  std::ranges::fill(y.values, 7);
  y.tensor.data = x.values.data();
  expect_refusal(run(), "y: expected an output with memory of its own");
  y.tensor.data = nullptr;
  expect_refusal(run(), "y: expected a pointer");
}

TEST_F(CApi, APlanRunsOnOtherTensorsOfItsShapeOnly) {
  faltung_plan* plan = nullptr;
  policy.solvers = "cpu.reference";
  ASSERT_EQ(faltung_plan_create(FALTUNG_FORWARD, &tensors, &options, &policy, nullptr, &plan),
            FALTUNG_OK);
  const std::unique_ptr<faltung_plan, void (*)(faltung_plan*)> owner(plan, faltung_plan_destroy);
  EXPECT_STREQ(faltung_plan_recipe(plan), "cpu.reference");
  ASSERT_EQ(faltung_plan_workspace_size(plan), 0);

  const Signal longer{{1, 2, 3, 4, 5}};
  const Signal wider{{1, 1, 1}};
  tensors.x = &longer.tensor;
  tensors.w = &wider.tensor;
  expect_refusal(faltung_plan_run(plan, &tensors, nullptr, 0, nullptr),
                 "x: expected f32 of sizes [1, 1, 4]");
  tensors.w = &w.tensor;

  // The tensors are checked anew at each run, since their addresses are new.
  const auto expect_refused = [&](const faltung_tensor* input, const char* message) {
    tensors.x = input;
    expect_refusal(faltung_plan_run(plan, &tensors, nullptr, 0, nullptr), message);
  };
  expect_refused(nullptr, "x: expected a tensor");
  faltung_tensor moved = x.tensor;
  moved.data = nullptr;
  expect_refused(&moved, "x: expected a pointer");
  moved.data = const_cast<float*>(&longer.values[1]);
  expect_refused(&moved, "x: expected an address aligned to 16 bytes");
  moved.data = y.values.data();
  expect_refused(&moved, "y: expected an output with memory of its own");
  const std::array<int64_t, 3> every_other{9, 9, 2};
  moved = x.tensor;
  moved.strides = every_other.data();
  expect_refused(&moved, "x: expected f32 of sizes [1, 1, 4] and strides [4, 4, 1]");
  tensors.bias = &w.tensor;
  expect_refused(&x.tensor, "bias: expected no tensor");
  tensors.bias = nullptr;

  Signal other{{0, 1, 0, 0}};
  const std::array<int64_t, 3> free_strides{9, 0, 1};  // Axes of one element may have any.
  other.tensor.strides = free_strides.data();
  tensors.x = &other.tensor;
  tensors.w = &w.tensor;
  ASSERT_EQ(faltung_plan_run(plan, &tensors, nullptr, 0, nullptr), FALTUNG_OK);
  EXPECT_EQ(y.values, (std::vector<float>{10, 1, 0}));
}

TEST_F(CApi, AShorterStructOfAnEarlierVersionGetsTheDefaults) {
  options.accumulate = 1;
  options.struct_size = offsetof(faltung_options, accumulate);
  ASSERT_EQ(run(), FALTUNG_OK);
  EXPECT_EQ(y.values, (std::vector<float>{21, 32, 43}));
}

TEST_F(CApi, NoStructSizeGivesPartOfAField) {
  const std::array<int64_t, 3> strides{4, 4, 1};
  x.tensor.strides = strides.data();
  policy.solvers = "cpu.*";
  context.allocate = [](void*, size_t bytes, void*) {
    return std::aligned_alloc(64, (bytes / 64 + 1) * 64);
  };
  context.deallocate = [](void*, void* block, void*) { std::free(block); };
  // Each list has the sizes that end between fields, and that leave enough for this call.
  const auto sweep = [&](auto& given, const std::set<std::size_t>& sound) {
    for (given.struct_size = 0; given.struct_size < sizeof(given); ++given.struct_size) {
      EXPECT_EQ(run(), sound.contains(given.struct_size) ? FALTUNG_OK : FALTUNG_BAD_ARGUMENT)
          << given.struct_size << " of " << sizeof(given);
    }
  };
  sweep(x.tensor, {32, 40, 44, 48, 52});
  sweep(tensors, {40, 48, 56, 64, 72, 80, 88, 96, 104, 112, 120, 128, 136, 144});
  sweep(options, {8, 32, 56, 80, 104, 128, 136, 148, 152, 156, 160, 172, 176});
  sweep(policy, {8, 16, 24, 28, 32, 36, 40, 44});
  sweep(context, {8, 16, 32, 40, 44});
}

TEST_F(CApi, AMissingGpuFailsAndTouchesNothing) {
  unsetenv("FALTUNG_AMD");
  for (Signal* signal : {&x, &w, &y}) signal->tensor.device_kind = FALTUNG_HIP;
  EXPECT_EQ(run(), FALTUNG_FAILED);
  EXPECT_EQ(y.values, (std::vector<float>{7, 7, 7}));
}

TEST_F(CApi, BadArgumentsAreNamed) {
  const auto with = [&](auto& field, auto value, const std::string& message) {
    const auto before = std::exchange(field, value);
    expect_refusal(run(), message);
    field = before;
  };
  with(options.stride[0], 0, "stride: expected at least 1, got 0");
  with(options.padding_rule[0], 9, "padding_rule: expected a constant from 0 to 2, got 9");
  with(options.struct_size, 0, "options: expected a struct_size");
  with(policy.struct_size, sizeof policy + 8, "policy: expected a struct_size");
  with(x.tensor.dtype, -1, "dtype: expected a constant");
  with(x.tensor.rank, 99, "x: expected a rank of 1 to 5, got 99");
  with(x.tensor.sizes, nullptr, "x: expected a pointer, got null");
  with(x.sizes[2], INT64_MAX, "sizes: expected fewer than 2^60 elements");
  with(tensors.w, nullptr, "w: expected a tensor, got none");
  with(tensors.db, &w.tensor, "db: expected no such tensor in this operation");
  with(context.deallocate, [](void*, void*, void*) {}, "context: expected both");
  expect_refusal(run(3), "operation: expected a constant");
  expect_refusal(faltung_run(FALTUNG_FORWARD, nullptr, nullptr, nullptr, nullptr), "tensors: ");
  expect_refusal(faltung_plan_run(nullptr, &tensors, nullptr, 0, nullptr), "plan: ");
}

TEST_F(CApi, EachThreadHasItsOwnLastError) {
  policy.solvers = "nothing";
  EXPECT_EQ(run(), FALTUNG_FAILED);
  std::thread([] { EXPECT_STREQ(faltung_last_error(), ""); }).join();
  EXPECT_TRUE(std::string(faltung_last_error()).starts_with("no solver can run"));
}

}  // namespace
}  // namespace faltung
