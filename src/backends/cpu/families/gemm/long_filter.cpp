// A piece is a box of taps by a box of outputs, and so a convolution of its own on views of the
// three tensors. The target is cleared first, and each piece accumulates onto it.
//
// In the forward and data passes several pieces add to one result. So that it is still rounded only
// once, 16-bit tensors are copied to f32 in the workspace.
#include "backends/cpu/families/gemm/long_filter.hpp"

#include <algorithm>
#include <memory>

#include "backends/cpu/families/bias/gradient.hpp"
#include "backends/cpu/passes/candidate.hpp"
#include "problem/definition.hpp"
#include "problem/scalars.hpp"

namespace faltung::cpu {
namespace {

constexpr double kMaxPieces = 1 << 16;

/// A piece along one axis, and where it starts in x, w and y.
struct Slice {
  Axis axis;
  int64_t input;
  int64_t tap;
  int64_t output;
};

/// Leaves out the outputs that meet only padding.
std::vector<Slice> slices_of(const Axis& axis, int64_t taps, int64_t outputs) {
  std::vector<Slice> slices;
  for (int64_t tap = 0; tap < axis.kernel; tap += taps) {
    Axis part = axis;
    part.kernel = std::min(taps, axis.kernel - tap);
    const int64_t start = tap * axis.dilation - axis.pad;
    const Range meeting = intersection(
        {0, axis.out},
        {ceil_div(1 - span(part) - start, axis.stride), ceil_div(axis.in - start, axis.stride)});
    for (int64_t output = meeting.begin; output < meeting.end; output += outputs) {
      part.out = std::min(outputs, meeting.end - output);
      const int64_t first = start + output * axis.stride;
      const Range read =
          intersection({0, axis.in}, {first, first + (part.out - 1) * axis.stride + span(part)});
      part.in = read.size();
      part.pad = read.begin - first;
      slices.push_back({part, read.begin, tap, output});
    }
  }
  return slices;
}

struct Cut {
  struct Piece {
    std::size_t problem;  ///< An index into the distinct ones.
    Element x, w, y;      ///< Its first elements.
  };

  std::vector<Problem> problems;
  std::vector<Piece> pieces;
};

/// Keeps the inner axes whole as far as it can. Nothing if there would be too many pieces.
std::optional<Cut> cut(const Problem& whole) {
  std::array<std::vector<Slice>, 3> slices;
  int64_t room = kMaxTaps;
  double count = 1;
  for (int a = kWidth; a >= kDepth; --a) {
    const Axis& axis = whole.axes[a];
    const int64_t phases = whole.pass == Pass::data ? std::min(axis.stride, axis.in) : 1;
    const int64_t outputs = phases > room ? 1 : axis.out;  // One output has no stride.
    const int64_t taps = ceil_div(axis.kernel, ceil_div(axis.kernel, room));
    room /= std::max(taps, outputs > 1 ? phases : 1);
    count *= static_cast<double>(ceil_div(axis.kernel, taps)) *
             static_cast<double>(ceil_div(axis.out, outputs));
    if (count > kMaxPieces) return std::nullopt;
    slices[a] = slices_of(axis, taps, outputs);
  }

  Problem part = whole;
  part.bias = Bias::none;
  part.accumulate = true;
  part.x.alignment = part.w.alignment = part.y.alignment = size_of(whole.dtype);
  Cut cut;
  for (const Slice& d : slices[kDepth]) {
    for (const Slice& h : slices[kHeight]) {
      for (const Slice& w : slices[kWidth]) {
        part.axes = {d.axis, h.axis, w.axis};
        const Problem problem = canonical(part);
        const auto known = std::ranges::find(cut.problems, problem);
        cut.pieces.push_back({static_cast<std::size_t>(known - cut.problems.begin()),
                              {.position = {d.input, h.input, w.input}},
                              {.position = {d.tap, h.tap, w.tap}},
                              {.position = {d.output, h.output, w.output}}});
        if (known == cut.problems.end()) cut.problems.push_back(problem);
      }
    }
  }
  return cut;
}

/// T is the type of the caller's elements, and Inner that of the pieces'.
template <class T, class Inner>
class PieceByPiece {
 public:
  PieceByPiece(const Problem& outer, const Problem& inner, Cut cut, std::vector<Executable> kernels)
      : outer_(outer), inner_(inner), cut_(std::move(cut)), kernels_(std::move(kernels)) {}

  [[nodiscard]] std::size_t workspace_size() const {
    std::size_t most = 0;
    for (const Executable& kernel : kernels_) most = std::max(most, kernel.workspace_size);
    for (const Operand operand : kFactors) most += copy_bytes(operand);
    return most;
  }

  void run(const Operands& operands, std::byte* workspace, const Context& context) const {
    const Operand target = written(outer_);
    Operands inner = operands;
    for (const Operand operand : kFactors) {
      if (!kWidens) break;
      member(inner, operand) = std::exchange(workspace, workspace + copy_bytes(operand));
      if (operand == target) continue;
      for_each_element(view(outer_, operand), [&](const Element& each) {
        at<Inner>(inner_, inner, operand, each) =
            static_cast<Inner>(at<T>(outer_, operands, operand, each));
      });
    }

    start(operands, inner);
    for (const auto& [problem, x, w, y] : cut_.pieces) {
      kernels_[problem].run(
          {&at<Inner>(inner_, inner, Operand::x, x), &at<Inner>(inner_, inner, Operand::w, w),
           &at<Inner>(inner_, inner, Operand::y, y)},
          workspace, context);
    }

    if (!kWidens) return;
    for_each_element(view(outer_, target), [&](const Element& each) {
      at<T>(outer_, operands, target, each) =
          static_cast<T>(at<Inner>(inner_, inner, target, each));
    });
  }

 private:
  static constexpr bool kWidens = !std::is_same_v<T, Inner>;

  template <class Scalar>
  static Scalar& at(const Problem& problem, const Operands& operands, Operand operand,
                    const Element& element) {
    return static_cast<Scalar*>(
        member(operands, operand))[element.offset(member(problem, operand))];
  }

  [[nodiscard]] std::size_t copy_bytes(Operand operand) const {
    const int64_t bytes = view(inner_, operand).elements() * size_of(inner_.dtype);
    return kWidens ? round_up(bytes, kWorkspaceAlignment) : 0;
  }

  /// Writes what the pieces add to: the bias, and the old values if the pass accumulates.
  void start(const Operands& operands, const Operands& inner) const {
    const Operand target = written(outer_);
    const auto* bias = outer_.pass == Pass::weight || outer_.bias == Bias::none
                           ? nullptr
                           : static_cast<const T*>(operands.bias);
    for_each_element(view(outer_, target), [&](const Element& each) {
      double value = bias ? static_cast<double>(bias[each.channel * outer_.bias_stride]) : 0;
      if (outer_.accumulate) value += static_cast<double>(at<T>(outer_, operands, target, each));
      at<Inner>(inner_, inner, target, each) = static_cast<Inner>(value);
    });
  }

  Problem outer_;
  Problem inner_;
  Cut cut_;
  std::vector<Executable> kernels_;  ///< For each distinct problem.
};

Executable build(const Problem& outer, const Problem& inner, const Cut& cut,
                 const std::vector<Candidate>& children) {
  std::vector<Executable> kernels;
  kernels.reserve(children.size());
  for (const Candidate& child : children) kernels.push_back(child.build().value());
  return visit_dtype(outer.dtype, [&]<class T>(T) {
    if (inner.dtype == outer.dtype) {
      return executable_of(std::make_shared<const PieceByPiece<T, T>>(outer, inner, cut, kernels));
    }
    return executable_of(
        std::make_shared<const PieceByPiece<T, Accumulator<T>>>(outer, inner, cut, kernels));
  });
}

/// The problem that the pieces are cut from.
Problem widened(Problem problem) {
  if (size_of(problem.dtype) > 2 || problem.pass == Pass::weight) return problem;
  problem.dtype = DType::f32;
  for (const Operand operand : kFactors) {
    member(problem, operand) = dense_layout(problem, operand, nearest_order(problem, operand));
  }
  return problem;
}

}  // namespace

Offer offer_in_pieces(const Problem& problem, Offer (*kernel)(const Request&)) {
  const Problem inner = widened(problem);
  const std::optional<Cut> pieces = cut(inner);
  if (!pieces) return Offer::decline("the filter or the stride would take over 2^16 pieces");
  std::vector<std::vector<Candidate>> offered;
  for (const Problem& part : pieces->problems) offered.push_back(kernel({part}).candidates);

  // Each recipe of the first piece is a candidate. The others follow it where they can.
  Offer offer{offered.empty() ? std::vector<Candidate>(1) : offered.front()};
  for (Candidate& candidate : offer.candidates) {
    std::vector<Candidate> children;
    for (const std::vector<Candidate>& choices : offered) {
      const auto same = std::ranges::find(choices, candidate.recipe, &Candidate::recipe);
      children.push_back(same != choices.end() ? *same
                                               : std::ranges::min(choices, {}, &Candidate::cost));
    }
    candidate.cost = 0;
    for (const Cut::Piece& piece : pieces->pieces) candidate.cost += children[piece.problem].cost;
    candidate.build = [problem, inner, cut = *pieces, children] {
      return build(problem, inner, cut, children);
    };
    if (problem.pass == Pass::weight && problem.bias != Bias::none) {
      candidate = followed_by(candidate, bias_gradient(problem, /*use_workspace=*/false));
    }
  }
  return offer;
}

}  // namespace faltung::cpu
