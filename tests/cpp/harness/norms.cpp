#include "harness/norms.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <map>

#include "harness/environment.hpp"
#include "harness/guarded.hpp"
#include "problem/accuracy.hpp"
#include "problem/activation.hpp"
#include "problem/norm_definition.hpp"
#include "support/text.hpp"

namespace faltung::testing {
namespace {

using enum NormOperand;
using Values = std::map<NormOperand, std::vector<double>>;

constexpr double kMomentum = 0.3;
constexpr double kEps = 1e-3;

double offset_of(const Norm& norm, NormData data) {
  if (data != NormData::offset) return 0;
  return size_of(norm.dtype) > 2 ? 1000 : 30;
}

std::vector<double> draw(const Norm& norm, NormOperand operand, NormData data,
                         std::mt19937_64& engine) {
  const bool is_offset = operand == x || operand == mean || operand == running_mean;
  // The kinks of relu6 and hardswish are to be reached.
  std::normal_distribution<double> normal(is_offset ? offset_of(norm, data) : 0,
                                          operand == weight || operand == y ? 3 : 1);
  std::vector<double> values(norm.elements_of(operand));
  for (double& value : values) {
    value = normal(engine);
    if (operand == running_var || operand == invstd) value = 0.5 + std::abs(value);
  }
  const std::size_t columns = values.size() / 2;
  for (std::size_t i = 0; operand == moments && i < columns; ++i) {
    values[i] += offset_of(norm, data);
    values[columns + i] = 0.5 + std::abs(values[columns + i]);
  }
  for (std::size_t i = 0; operand == sums && i < columns; ++i) {
    values[i] += offset_of(norm, data) * values[columns + i];
  }
  if (data == NormData::outlier && operand == x) values.front() = 3e4;
  if (data == NormData::poisoned && (operand == x || operand == dy)) {
    values[engine() % values.size()] = operand == x ? NAN : INFINITY;
  }
  return values;
}

Values defined(const Norm& norm, const Values& inputs) {
  Values exact;
  const auto read = [&](NormOperand operand, int64_t at) { return inputs.at(operand)[at]; };
  const auto write = [&](NormOperand operand, int64_t at, double value) {
    exact[operand].resize(norm.elements_of(operand));
    const bool overflows = norm.dtype_of(operand) == DType::f16 && std::abs(value) >= 65520;
    exact[operand][at] = overflows ? INFINITY : value;
  };
  for (int64_t group = 0; group < norm.channels / norm.group_size; ++group) {
    define_group(norm, group, {read, write, kMomentum, kEps});
  }
  return exact;
}

/// A mean in f32 is off by up to half a unit in its last place, and so is each distance from it.
double bound_of(const Norm& norm, NormOperand operand, NormData data) {
  const double rounding = norm.dtype == DType::f64 ? 0x1p-53 : 0x1p-24;
  return error_bound(norm.dtype_of(operand), {}) + 4 * rounding * offset_of(norm, data);
}

/// What is not finite must be so on both sides. The rest is compared.
double error_of(std::vector<double> values, std::vector<double> exact, double least_norm) {
  for (std::size_t i = 0; i < exact.size(); ++i) {
    if (!std::isfinite(exact[i]) && !std::isfinite(values[i])) values[i] = exact[i] = 0;
  }
  values.push_back(least_norm);
  exact.push_back(least_norm);
  return relative_error(values, exact);
}

}  // namespace

Norm random_norm(std::mt19937_64& engine) {
  const auto pick = [&](std::initializer_list<int64_t> items) {
    return items.begin()[engine() % items.size()];
  };
  const auto sometimes = [&](unsigned bits) { return engine() % 2 == 0 ? bits : 0; };
  Norm norm{.backward = engine() % 2 == 0,
            .dtype = static_cast<DType>(engine() % 4),
            .order = static_cast<Channels>(engine() % 2),
            .statistics = static_cast<Statistics>(pick({0, 1, 2, 2, 2, 3, 3, 3})),
            .activation = canonical({static_cast<Activation::Kind>(engine() % 7), 0.2})};
  do {
    norm.group_size = norm.statistics == Statistics::sample ? pick({1, 1, 2, 3, 8, 70}) : 1;
    norm.batch = pick({1, 2, 3, 8, 37, 300});
    norm.channels = norm.group_size * pick({1, 2, 3, 8, 12, 33, 96, 264, 1030});
    norm.positions = pick({1, 2, 7, 16, 49, 196, 1024, 4099, 40000});
  } while (norm.elements_of(x) > 130'000 || (norm.trains() && norm.set_size() < 8));

  const unsigned saved = norm.statistics == Statistics::none ? 0 : bit(mean) | bit(invstd);
  const unsigned running = bit(running_mean) | bit(running_var);
  norm.operands = bit(x) | sometimes(bit(weight)) | sometimes(bit(bias)) | sometimes(bit(residual));
  if (norm.backward) {
    norm.operands |= bit(dy) | (engine() % 8 == 0 ? bit(dbias) : bit(dx));
    for (const NormOperand each : {more_dy, dresidual, dweight, dbias}) {
      norm.operands |= sometimes(bit(each));
    }
    if (has_slope_in_result(norm.activation)) norm.operands |= sometimes(bit(y));
    norm.operands |= norm.statistics == Statistics::fixed && engine() % 2 == 0 ? running : saved;
    if (norm.has(y) && !norm.trains() && !norm.has(dweight)) norm.operands &= ~bit(x);
  } else {
    norm.operands |= bit(y) | sometimes(saved);
    if (norm.trains()) norm.operands |= sometimes(bit(unbiased)) | sometimes(bit(variance));
    if (norm.trains() && norm.has(mean) && engine() % 3 == 0) norm.operands &= ~bit(y);
    if (norm.trains()) norm.operands |= sometimes(bit(moments));
    if (norm.statistics == Statistics::batch) norm.operands |= sometimes(running);
    if (norm.statistics == Statistics::fixed) norm.operands |= running;
  }
  if (norm.backward && norm.trains() && engine() % 4 == 0) {
    norm.activation = {};
    norm.operands = (norm.operands & ~bit(more_dy) & ~bit(dresidual)) | bit(sums) | bit(dx);
  }
  norm.per_sample = norm.statistics == Statistics::none && engine() % 2 == 0;
  if (size_of(norm.dtype) == 2) norm.narrow = sometimes(engine()) & ~(bit(weight) - 1);
  check(norm);
  return norm;
}

void check_norm(const Norm& norm, Device device, NormData data, std::uint64_t seed) {
  const NormCandidate candidate = backend_of(device).offer_norm(norm);
  SCOPED_TRACE(concat(to_string(norm), ", ", candidate.recipe, ", operands ", norm.operands,
                      ", data ", static_cast<int>(data), ", seed ", seed));
  const NormFunction run = candidate.build();
  const auto flat = [](int64_t size) { return View{{1, 1, 1, 1, size}, {0, 0, 0, 0, 1}}; };
  Guarded workspace(flat(candidate.workspace_size / 4), DType::f32, kWorkspaceAlignment, device);

  std::mt19937_64 engine(seed);
  std::map<NormOperand, Guarded> tensors;
  NormOperands operands{.momentum = kMomentum, .eps = kEps};
  Values inputs;
  for (const NormOperand operand : kNormOperands) {
    if (!norm.has(operand)) continue;
    const DType dtype = norm.dtype_of(operand);
    const int alignment = is_like_x(operand) ? Layout::kFullAlignment : size_of(dtype);
    Guarded& tensor =
        tensors.try_emplace(operand, flat(norm.elements_of(operand)), dtype, alignment, device)
            .first->second;
    operands[operand] = tensor.data();
    if (!norm.reads(operand)) continue;
    tensor.write(draw(norm, operand, data, engine));
    inputs[operand] = tensor.read();
  }

  const auto results_with = [&](int threads) {
    workspace.write({});
    for (auto& [operand, tensor] : tensors) {
      if (norm.writes(operand))
        tensor.write(norm.reads(operand) ? inputs[operand] : Values::mapped_type());
    }
    run(operands, static_cast<std::byte*>(workspace.data()), {.threads = threads});
    Values results;
    for (auto& [operand, tensor] : tensors) {
      results[operand] = tensor.read();
      EXPECT_TRUE(tensor.intact()) << to_string(operand);
    }
    workspace.read();
    EXPECT_TRUE(workspace.intact());
    return results;
  };
  const Values results = results_with(3);
  const Values again = results_with(1);
  const Values exact = defined(norm, inputs);
  for (const auto& [operand, values] : results) {
    const std::vector<double>& same = norm.writes(operand) ? again.at(operand) : inputs[operand];
    EXPECT_EQ(std::memcmp(values.data(), same.data(), values.size() * sizeof(double)), 0)
        << to_string(operand);
    if (!norm.writes(operand)) continue;
    // A few sums may cancel by chance, so they are measured against the size of their terms.
    const bool is_sum = operand == dweight || operand == dbias;
    const double least = is_sum ? std::sqrt(norm.batch * norm.positions) : operand == mean ? 1 : 0;
    EXPECT_LE(error_of(values, exact.at(operand), least), bound_of(norm, operand, data))
        << to_string(operand);
  }
}

void check_random_norms(Device device, int count, std::uint64_t seed) {
  for_each_index(device, count, [&](std::size_t i) {
    std::mt19937_64 engine(i + 100'000 * seed);
    check_norm(random_norm(engine), device, static_cast<NormData>(i % 4), i + 100'000 * seed);
  });
}

}  // namespace faltung::testing
