// The outcome of timing one problem, and the text in which it is stored:
//
//   faltung tuning 1
//   device     NVIDIA H100 80GB HBM3
//   solvers    cuda.cudnn/1 (cuDNN 9.19.0), cuda.depthwise_pixels/1 (NVRTC 13.0)
//   math       plain
//   workspace  4294967296
//   search     measure
//   problem    forward bf16 n=128 g=96 c=1 k=1 in=56x56 out=56x56 kernel=7x7 ...
//   recipe     cuda.depthwise_pixels[tile=7x2,pack=4,lanes=16x1x8,splits=22]
//   standby    cuda.cudnn[engine=7]
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "faltung/policy.hpp"
#include "faltung/problem.hpp"

namespace faltung {

/// All that decides the winner, apart from the problem.
struct TuningKey {
  std::string device;
  std::string solvers;  ///< Those that the policy lets take part, with their versions.
  Math math;
  std::size_t max_workspace = 0;

  bool operator==(const TuningKey&) const = default;
};

struct TuningRecord {
  TuningKey tuning_key;
  Search search = Search::measure;
  Problem problem;
  std::string recipe;   ///< The winner's.
  std::string standby;  ///< A second choice. The format has it, but planning does not use it.

  bool operator==(const TuningRecord&) const = default;
};

std::string to_string(const TuningRecord& record);

/// Nothing if the text is damaged, cut short or of another version.
std::optional<TuningRecord> parse_record(std::string_view text);

}  // namespace faltung
