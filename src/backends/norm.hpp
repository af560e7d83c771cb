// What a backend answers when it is asked for a norm. It has one way for each, so nothing is timed.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <string>

#include "backends/norm_sets.hpp"
#include "faltung/context.hpp"
#include "problem/norm.hpp"

namespace faltung {

/// Never allocates device memory, compiles or synchronises, and may be called from many threads.
using NormFunction = std::function<void(const NormOperands&, std::byte* workspace, const Context&)>;

struct NormCandidate {
  std::string recipe;  ///< Such as "cuda.norm[pixels,splits=132]".
  std::size_t workspace_size = 0;
  /// Each kernel that it runs, by its source, with a function that compiles it. The function is
  /// empty if that has been done.
  std::map<std::string, std::function<void()>> kernels;
  std::function<NormFunction()> build;
};

/// The workspace of norm_sets.hpp.
struct NormWorkspace {
  /// For so many partials in each channel of a slice, whose numbers have `sum_size` bytes. Throws
  /// UnsupportedError if there are too many to count.
  NormWorkspace(const Norm& norm, int64_t parts, int sum_size);

  SetLayout layout;
  int64_t partials_offset;
  std::size_t bytes;
};

/// Whether the pass has a phase that sums.
inline bool has_partials(const Norm& norm) {
  return norm.trains() || norm.has(NormOperand::dweight) || norm.has(NormOperand::dbias);
}

/// Whether a neighbouring layer has done that phase.
inline bool has_given_partials(const Norm& norm) {
  return norm.has(NormOperand::moments) || norm.has(NormOperand::sums);
}

/// Whether the gradients of the weight and the bias need a merge of their own. They do not if dx is
/// worked out from sets that are channels.
inline bool merges_parameters_apart(const Norm& norm) {
  return (norm.has(NormOperand::dweight) || norm.has(NormOperand::dbias)) &&
         !(norm.has(NormOperand::dx) && norm.statistics == Statistics::batch);
}

}  // namespace faltung
