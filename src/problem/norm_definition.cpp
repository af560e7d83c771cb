#include "problem/norm_definition.hpp"

#include <cmath>
#include <map>

#include "problem/activation.hpp"

namespace faltung {
namespace {

using enum NormOperand;

/// The gradients of the weight and the bias, by their index.
using ParameterGradients = std::map<int64_t, std::pair<double, double>>;

class SetDefinition {
 public:
  SetDefinition(const Norm& norm, int64_t slice, int64_t group, const NormValues& values)
      : norm_(norm),
        values_(values),
        slice_(slice),
        group_(group),
        set_(slice * (norm.channels / norm.group_size) + group) {
    if (norm.statistics == Statistics::none) return;
    if (norm.backward && norm.has(mean)) {
      mean_ = get(mean, set_);
      invstd_ = get(invstd, set_);
      return;
    }
    if (norm.has(moments)) {
      mean_ = average([&](int64_t, int64_t c) { return given(moments, 0, c); });
      variance_ = average([&](int64_t, int64_t c) {
        return given(moments, 1, c) + std::pow(given(moments, 0, c) - mean_, 2);
      });
    } else if (norm.trains()) {
      mean_ = average([&](int64_t at, int64_t) { return get(x, at); });
      variance_ = average([&](int64_t at, int64_t) { return std::pow(get(x, at) - mean_, 2); });
    } else {
      mean_ = get(running_mean, set_);
      variance_ = get(running_var, set_);
    }
    invstd_ = 1 / std::sqrt(variance_ + values.eps);
  }

  void forward() const {
    put(mean, set_, mean_);
    put(invstd, set_, invstd_);
    put(variance, set_, variance_);
    const auto count = static_cast<double>(norm_.set_size());
    const double corrected = variance_ * count / (count - 1);
    put(unbiased, set_, corrected);
    for (const auto& [running, value] :
         {std::pair(running_mean, mean_), std::pair(running_var, corrected)}) {
      put(running, set_, std::lerp(get(running, set_), value, values_.momentum));
    }
    each([&](int64_t at, int64_t c) { put(y, at, activate(norm_.activation, z(at, c))); });
  }

  void backward(ParameterGradients& parameters) const {
    const double through_mean =
        average([&](int64_t at, int64_t c) { return terms(at, c).second * weight_of(c); });
    const double through_variance =
        average([&](int64_t at, int64_t c) { return terms(at, c).first * weight_of(c); });
    each([&](int64_t at, int64_t c) {
      const double shared = norm_.trains() ? through_mean + normalised(at) * through_variance : 0;
      put(dx, at, (dz(at, c) * weight_of(c) - shared) * invstd_);
      put(dresidual, at, dz(at, c));
      parameters[parameter(c)].first += terms(at, c).first;
      parameters[parameter(c)].second += terms(at, c).second;
    });
  }

 private:
  [[nodiscard]] double get(NormOperand operand, int64_t offset, double missing = 0) const {
    return norm_.has(operand) ? values_.read(operand, offset) : missing;
  }
  void put(NormOperand operand, int64_t offset, double value) const {
    if (norm_.writes(operand)) values_.write(operand, offset, value);
  }

  [[nodiscard]] double given(NormOperand rows, int64_t row, int64_t c) const {
    return get(rows, (row * norm_.slices() + slice_) * norm_.channels + c);
  }
  [[nodiscard]] int64_t parameter(int64_t c) const { return norm_.per_sample ? set_ : c; }
  [[nodiscard]] double weight_of(int64_t c) const { return get(weight, parameter(c), 1); }

  /// What an element adds to the gradients of the weight and the bias. Given sums are shared out
  /// evenly.
  [[nodiscard]] std::pair<double, double> terms(int64_t at, int64_t c) const {
    if (!norm_.has(sums)) return {dz(at, c) * normalised(at), dz(at, c)};
    const auto count = static_cast<double>(norm_.set_size() / norm_.group_size);
    return {(given(sums, 0, c) - mean_ * given(sums, 1, c)) * invstd_ / count,
            given(sums, 1, c) / count};
  }

  [[nodiscard]] double normalised(int64_t at) const { return (get(x, at) - mean_) * invstd_; }
  [[nodiscard]] double z(int64_t at, int64_t c) const {
    return normalised(at) * weight_of(c) + get(bias, parameter(c)) + get(residual, at);
  }
  [[nodiscard]] double dz(int64_t at, int64_t c) const {
    return activation_gradient(norm_.activation, norm_.has(y) ? get(y, at) : z(at, c),
                               get(dy, at) + get(more_dy, at));
  }

  /// Calls `visit(offset, channel)` for each element of the set.
  template <class Visit>
  void each(const Visit& visit) const {
    const int64_t samples = norm_.batch / norm_.slices();
    for (int64_t n = slice_ * samples; n < (slice_ + 1) * samples; ++n) {
      for (int64_t c = group_ * norm_.group_size; c < (group_ + 1) * norm_.group_size; ++c) {
        for (int64_t p = 0; p < norm_.positions; ++p) {
          visit(norm_.order == Channels::first ? (n * norm_.channels + c) * norm_.positions + p
                                               : (n * norm_.positions + p) * norm_.channels + c,
                c);
        }
      }
    }
  }

  template <class Term>
  [[nodiscard]] double average(const Term& term) const {
    long double sum = 0;
    each([&](int64_t at, int64_t c) { sum += term(at, c); });
    return static_cast<double>(sum / norm_.set_size());
  }

  const Norm& norm_;
  const NormValues& values_;
  int64_t slice_;
  int64_t group_;
  int64_t set_;
  double mean_ = 0;
  double variance_ = 1;
  double invstd_ = 1;
};

}  // namespace

void define_group(const Norm& norm, int64_t group, const NormValues& values) {
  ParameterGradients parameters;
  for (int64_t slice = 0; slice < norm.slices(); ++slice) {
    const SetDefinition set(norm, slice, group, values);
    norm.backward ? set.backward(parameters) : set.forward();
  }
  for (const auto& [channel, gradients] : parameters) {
    if (norm.has(dweight)) values.write(dweight, channel, gradients.first);
    if (norm.has(dbias)) values.write(dbias, channel, gradients.second);
  }
}

}  // namespace faltung
