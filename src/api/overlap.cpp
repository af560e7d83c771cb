// Two elements meet if  sum(i * a.strides) - sum(j * b.strides) = distance  has a solution with the
// indices in range. Taking the largest stride first leaves one or two choices for each index in any
// layout that slicing and permuting can make, so a depth-first search settles it in a few steps.
#include "api/overlap.hpp"

#include <algorithm>
#include <span>

#include "support/integers.hpp"

namespace faltung {
namespace {

constexpr int kSearchSteps = 100'000;

/// A positive stride times any count from `least` to `most`.
struct Term {
  int64_t stride;
  int64_t least;
  int64_t most;
};

bool search(std::span<const Term> terms, int64_t target, int& steps_left) {
  if (terms.empty()) return target == 0;
  int64_t rest_least = 0;
  int64_t rest_most = 0;
  for (const Term& term : terms.subspan(1)) {
    rest_least += term.stride * term.least;
    rest_most += term.stride * term.most;
  }
  const Term& term = terms.front();
  const int64_t first = std::max(term.least, ceil_div(target - rest_most, term.stride));
  const int64_t last = std::min(term.most, floor_div(target - rest_least, term.stride));
  for (int64_t count = first; count <= last; ++count) {
    --steps_left;
    if (steps_left < 0 || search(terms.subspan(1), target - count * term.stride, steps_left)) {
      return true;
    }
  }
  return false;
}

/// From the lowest byte of a tensor that has elements to just past its highest.
std::pair<std::uintptr_t, std::uintptr_t> byte_range(const Tensor& tensor, const void* data) {
  const int size = size_of(tensor.dtype);
  auto begin = reinterpret_cast<std::uintptr_t>(data);
  std::uintptr_t end = begin + size;
  for (std::size_t i = 0; i < tensor.sizes.size(); ++i) {
    (tensor.strides[i] < 0 ? begin : end) += (tensor.sizes[i] - 1) * tensor.strides[i] * size;
  }
  return {begin, end};
}

class Equation {
 public:
  void add(int64_t stride, int64_t least, int64_t most) {
    if (stride == 0) return;
    const Term term = stride > 0 ? Term{stride, least, most} : Term{-stride, -most, -least};
    const auto place = std::find_if(terms_.begin(), terms_.end(),
                                    [&](const Term& other) { return other.stride <= term.stride; });
    if (place != terms_.end() && place->stride == term.stride) {
      place->least += term.least;
      place->most += term.most;
    } else {
      terms_.insert(place, term);
    }
  }

  [[nodiscard]] bool can_equal(int64_t target) const {
    int steps_left = kSearchSteps;
    return search(terms_, target, steps_left);
  }

 private:
  std::vector<Term> terms_;  // By falling stride.
};

}  // namespace

bool overlap(const Tensor& a, const void* a_data, const Tensor& b, const void* b_data) {
  const auto [a_begin, a_end] = byte_range(a, a_data);
  const auto [b_begin, b_end] = byte_range(b, b_data);
  if (a_end <= b_begin || b_end <= a_begin) return false;
  if (size_of(a.dtype) != size_of(b.dtype)) return true;  // One holds offsets, which have no gaps.

  Equation equation;
  for (std::size_t i = 0; i < a.sizes.size(); ++i) {
    if (a.sizes[i] > 1) equation.add(a.strides[i], 0, a.sizes[i] - 1);
  }
  for (std::size_t i = 0; i < b.sizes.size(); ++i) {
    if (b.sizes[i] > 1) equation.add(b.strides[i], 1 - b.sizes[i], 0);
  }
  const auto bytes = static_cast<int64_t>(reinterpret_cast<std::uintptr_t>(b_data) -
                                          reinterpret_cast<std::uintptr_t>(a_data));
  // Where the two are not aligned alike, an element of one lies across two places of the other.
  const int size = size_of(a.dtype);
  return equation.can_equal(floor_div(bytes, size)) ||
         (bytes % size != 0 && equation.can_equal(ceil_div(bytes, size)));
}

bool overlaps_itself(const Tensor& tensor) {
  // Two indices differ first along some axis, where one of them is the greater.
  for (std::size_t first = 0; first < tensor.sizes.size(); ++first) {
    if (tensor.sizes[first] == 1) continue;
    Equation equation;
    equation.add(tensor.strides[first], 1, tensor.sizes[first] - 1);
    for (std::size_t i = first + 1; i < tensor.sizes.size(); ++i) {
      const int64_t most = tensor.sizes[i] - 1;
      if (most > 0) equation.add(tensor.strides[i], -most, most);
    }
    if (equation.can_equal(0)) return true;
  }
  return false;
}

}  // namespace faltung
