// What a norm does once for each set, on any backend. GPU kernels compile this file too, so it
// includes no standard header.
//
// A pass has three phases, with the workspace between them:
//
//   sum      each tile leaves a partial for each of its channels: Moments, or backward Products
//   merge    each set's partials are merged in a fixed order, and give its two terms
//   apply    each element is worked out from its channel's Coefficients
//
// A pass that is given its moments or its sums leaves out the first. Those are then its partials.
//
//   workspace:  | two terms for each set | partials, by slice, part and channel |
#pragma once

#include "problem/norm_operands.hpp"

namespace faltung {

template <class S>
struct Moments {
  S count = 0;
  S mean = 0;
  S squares = 0;  ///< Of the distances from the mean.

  /// Chan's update, which stays accurate however far the mean is from zero.
  constexpr void merge(const Moments& other) {
    if (other.count == 0) return;
    const S share = other.count / (count + other.count);
    const S distance = other.mean - mean;
    squares += other.squares + distance * (distance * (count * share));
    mean += distance * share;
    count += other.count;
  }

  /// Merging rounds a large count, so the exact one is given.
  [[nodiscard]] constexpr S variance(S exact_count) const {
    return squares < 0 ? 0 : squares / exact_count;
  }
};

/// The sums of z's gradient, and of its products with the normalised x.
template <class S>
struct Products {
  S gradient = 0;
  S product = 0;

  constexpr void merge(const Products& other) {
    gradient += other.gradient;
    product += other.product;
  }
};

///   z  = (x - mean) * scale + shift
///   dx = dz * scale + (x - mean) * slope + offset
template <class S>
struct Coefficients {
  S mean = 0;
  S invstd = 1;
  S scale = 1;
  S shift = 0;
  S slope = 0;
  S offset = 0;
};

/// A Norm's sets, and their partials.
struct SetLayout {
  long long channels;
  long long group_size;
  long long sets;
  long long set_size;
  long long parts;  ///< Partials for each channel in a slice.
  Statistics statistics;
  unsigned narrow;
  long long channels_per_mean;  ///< The norm's group size, whichever sets are merged.

  [[nodiscard]] constexpr long long partials_per_set() const { return parts * group_size; }
  [[nodiscard]] constexpr long long slices() const { return sets * group_size / channels; }
  /// The same partials as the gradients of the weight and the bias need them. Without statistics,
  /// the sets are those already.
  [[nodiscard]] constexpr SetLayout by_parameter() const {
    if (statistics == Statistics::none) return *this;
    return {channels, 1, channels, 0, parts * slices(), Statistics::fixed, narrow, group_size};
  }
};

/// `Scalars` has the type `Sum`, and `get`, `put` and `inverse_root` for it.
template <class Scalars>
class NormSets {
 public:
  using S = typename Scalars::Sum;
  using Long = long long;
  using enum NormOperand;

  /// `terms` and `partials` are the two halves of the workspace.
  constexpr NormSets(const NormOperands& operands, const SetLayout& layout, void* terms,
                     void* partials)
      : operands_(operands), layout_(layout), terms_(static_cast<S*>(terms)), partials_(partials) {}

  template <class Partial>
  [[nodiscard]] constexpr Partial& partial(Long slice, Long part, Long channel) const {
    return static_cast<Partial*>(
        partials_)[(slice * layout_.parts + part) * layout_.channels + channel];
  }

  /// One of the partials that are merged for a set.
  template <class Partial>
  [[nodiscard]] constexpr Partial partial_of_set(Long set, Long index) const {
    const Long slice = quotient(set * layout_.group_size, layout_.channels);
    const Long part = quotient(index, layout_.group_size);
    const Long channel = (set - part) * layout_.group_size + index - slice * layout_.channels;
    const Long column = (slice * layout_.parts + part) * layout_.channels + channel;
    if constexpr (requires { Partial().squares; }) {
      return operands_[moments] != nullptr ? given_moments(column)
                                           : partial<Partial>(slice, part, channel);
    } else {
      return weighted(operands_[sums] != nullptr ? given_products(column)
                                                 : partial<Partial>(slice, part, channel),
                      channel);
    }
  }

  /// If so there is nothing to merge.
  [[nodiscard]] constexpr bool has_moments_of_sets() const {
    return operands_[moments] != nullptr && layout_.group_size == 1;
  }
  [[nodiscard]] constexpr Moments<S> given_moments(Long column) const {
    const S count = static_cast<S>(layout_.set_size) / static_cast<S>(layout_.group_size);
    return {count, get(moments, column), count * get(moments, given_columns() + column)};
  }

  constexpr void finish(Long set, const Moments<S>& total) const {
    const S count = static_cast<S>(layout_.set_size);
    const S biased = total.variance(count);
    terms_[2 * set] = total.mean;
    terms_[2 * set + 1] = invstd_of(biased);
    save(set, terms_[2 * set], terms_[2 * set + 1]);
    const S corrected = biased * (count / (count - 1));
    put(variance, set, biased);
    put(unbiased, set, corrected);
    const S momentum = static_cast<S>(operands_.momentum);
    put(running_mean, set, (1 - momentum) * get(running_mean, set) + momentum * total.mean);
    put(running_var, set, (1 - momentum) * get(running_var, set) + momentum * corrected);
  }

  constexpr void finish(Long set, const Products<S>& total) const {
    if (layout_.statistics != Statistics::sample) {
      put(dweight, set, total.product);
      put(dbias, set, total.gradient);
    }
    if (layout_.statistics < Statistics::batch) return;
    terms_[2 * set] = total.gradient / static_cast<S>(layout_.set_size);
    terms_[2 * set + 1] = total.product / static_cast<S>(layout_.set_size);
  }

  /// Writes `mean` and `invstd`, if the norm has them.
  constexpr void save(Long set, S its_mean, S its_invstd) const {
    put(mean, set, its_mean);
    put(invstd, set, its_invstd);
  }

  /// All but the slope and the offset. A forward pass that trains must have merged the set, or have
  /// its moments.
  [[nodiscard]] constexpr Coefficients<S> coefficients(Long slice, Long channel,
                                                       bool backward) const {
    const Long set = set_of(slice, channel);
    const Long parameter = layout_.statistics == Statistics::none ? set : channel;
    Coefficients<S> result{.scale = get(weight, parameter, 1), .shift = get(bias, parameter)};
    if (backward && operands_[mean] != nullptr) {
      result.mean = get(mean, set);
      result.invstd = get(invstd, set);
    } else if (!backward && has_moments_of_sets()) {
      const Moments<S> given = given_moments(set);
      result.mean = given.mean;
      result.invstd = invstd_of(given.variance(given.count));
    } else if (layout_.statistics == Statistics::fixed) {
      result.mean = get(running_mean, set);
      result.invstd = invstd_of(get(running_var, set));
    } else if (layout_.statistics != Statistics::none) {
      result.mean = terms_[2 * set];
      result.invstd = terms_[2 * set + 1];
    }
    result.scale *= result.invstd;
    return result;
  }

  /// Those two, for a backward pass that trains and has merged the set.
  constexpr void complete(Coefficients<S>& partly, Long slice, Long channel) const {
    const Long set = set_of(slice, channel);
    const S factor = layout_.group_size == 1 ? partly.scale : partly.invstd;
    partly.offset = -factor * terms_[2 * set];
    partly.slope = -factor * terms_[2 * set + 1] * partly.invstd;
  }

  [[nodiscard]] constexpr Long set_of(Long slice, Long channel) const {
    return quotient(slice * layout_.channels + channel, layout_.group_size);
  }

 private:
  /// No backend takes 2^32 partials, and a GPU divides wider numbers slowly.
  static constexpr Long quotient(Long a, Long b) {
    return static_cast<unsigned>(a) / static_cast<unsigned>(b);
  }

  [[nodiscard]] constexpr Long given_columns() const {
    return layout_.sets * layout_.partials_per_set();
  }
  [[nodiscard]] constexpr Products<S> given_products(Long column) const {
    const Long saved = quotient(column, layout_.channels_per_mean);
    const S gradient = get(sums, given_columns() + column);
    return {gradient, (get(sums, column) - get(mean, saved) * gradient) * get(invstd, saved)};
  }

  /// Channels that share a set count by their weights. For a lone one that waits until `complete`.
  [[nodiscard]] constexpr Products<S> weighted(const Products<S>& lone, Long channel) const {
    const S factor = layout_.group_size == 1 ? 1 : get(weight, channel, 1);
    return {factor * lone.gradient, factor * lone.product};
  }

  [[nodiscard]] constexpr S invstd_of(S its_variance) const {
    return Scalars::inverse_root(its_variance + static_cast<S>(operands_.eps));
  }
  [[nodiscard]] constexpr S get(NormOperand operand, Long index, S missing = 0) const {
    if (operands_[operand] == nullptr) return missing;
    return Scalars::get(operands_[operand], (layout_.narrow & bit(operand)) != 0, index);
  }
  constexpr void put(NormOperand operand, Long index, S value) const {
    if (operands_[operand] == nullptr) return;
    Scalars::put(operands_[operand], (layout_.narrow & bit(operand)) != 0, index, value);
  }

  const NormOperands& operands_;
  const SetLayout& layout_;
  S* terms_;
  void* partials_;
};

}  // namespace faltung
