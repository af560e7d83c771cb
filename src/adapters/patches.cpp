// The patches adapter, for layers whose stride is their filter. Their windows do not overlap, so a
// copy of x with one patch in each row is no larger than x, and the layer is then pointwise. That
// pays where the product takes much longer than the copy, as in a vision transformer's embedding.
#include <algorithm>
#include <vector>

#include "adapters/adapters.hpp"
#include "adapters/stages.hpp"
#include "problem/merging.hpp"
#include "problem/shape.hpp"

namespace faltung {
namespace {

constexpr std::size_t kCopyAxes = std::tuple_size_v<View::Extents>;
constexpr std::size_t kMostCopies = 4;

/// One of the indices that name an element of a patch, with its strides in x and in the matrix.
struct Index {
  int64_t size = 1;
  int64_t in_x = 0;
  int64_t in_matrix = 0;
};

/// A copy, and where it starts in bytes.
struct Part {
  Copy copy;
  int64_t from = 0;
  int64_t to = 0;
};

std::string refusal(const Problem& problem) {
  const bool writes_x = problem.pass == Pass::data;
  const auto has_patches = [&](const Axis& axis) {
    const int64_t covered = axis.out * axis.kernel;
    return span(axis) == axis.kernel && axis.pad == 0 &&
           (axis.stride == axis.kernel || axis.out == 1) &&
           (writes_x ? axis.in == covered : axis.in >= covered);
  };
  if (problem.groups > 1 || !std::ranges::all_of(problem.axes, has_patches)) {
    return "the windows are not patches of all channels, side by side";
  }
  if (taps(gpu::with_merged_axes(problem)) == 1) return "the patches lie as a matrix already";
  if (problem.bias == Bias::x || (writes_x && (problem.accumulate || has_epilogue(problem)))) {
    return "it only copies x, and adds nothing to it";
  }
  if (!is_aligned(problem)) return "it needs aligned tensors";
  const bool is_matrix = is_dense(problem, Operand::w, Channels::first) ||
                         is_dense(problem, Operand::w, Channels::last);
  return is_matrix ? "" : "w is not dense";
}

/// Its channels are the elements of a patch, in the order in which a filter has them.
Problem pointwise_of(const Problem& problem) {
  Problem inner = problem;
  inner.in_channels *= taps(problem);
  for (Axis& axis : inner.axes) axis = {.in = axis.out, .out = axis.out};
  inner.x = dense_layout(inner, Operand::x, Channels::last);
  inner.w = dense_layout(inner, Operand::w, Channels::last);
  inner.w.alignment = problem.w.alignment;
  return inner;
}

/// From the fastest in the matrix on. Those that continue each other on both sides are merged.
std::vector<Index> indices_of(const Problem& problem, const Layout& matrix) {
  std::vector<Index> all{{problem.batch, problem.x.outer, matrix.outer},
                         {problem.in_channels, problem.x.channel, problem.w.channel}};
  for (int a = 0; a < 3; ++a) {
    const Axis& axis = problem.axes.at(a);
    all.push_back({axis.out, axis.kernel * problem.x.spatial.at(a), matrix.spatial.at(a)});
    all.push_back({axis.kernel, problem.x.spatial.at(a), problem.w.spatial.at(a)});
  }
  std::erase_if(all, [](const Index& index) { return index.size == 1; });
  std::ranges::sort(all, {}, &Index::in_matrix);
  std::vector<Index> merged;
  for (const Index& index : all) {
    if (!merged.empty() && index.in_x == merged.back().in_x * merged.back().size) {
      merged.back().size *= index.size;
    } else {
      merged.push_back(index);
    }
  }
  return merged;
}

/// From x to the matrix. A copy has five axes, so there is one for each value of a sixth index.
/// None if they would be too many.
std::vector<Part> gathering_parts(const Problem& problem, const Layout& matrix) {
  std::vector<Index> indices = indices_of(problem, matrix);
  Index outer;
  if (indices.size() > kCopyAxes) {
    const auto shortest =
        std::ranges::min_element(indices.begin() + 1, indices.end(), {}, &Index::size);
    outer = *shortest;
    indices.erase(shortest);
  }
  if (indices.size() > kCopyAxes || outer.size > int64_t{kMostCopies}) return {};
  indices.resize(kCopyAxes);

  const auto layout = [&](int64_t Index::* stride) {
    return Layout{indices[4].*stride,
                  indices[3].*stride,
                  {indices[2].*stride, indices[1].*stride, indices[0].*stride}};
  };
  Copy copy{problem.dtype, {}, layout(&Index::in_x), layout(&Index::in_matrix)};
  std::ranges::transform(indices, copy.sizes.rbegin(), &Index::size);
  std::vector<Part> parts;
  for (int64_t i = 0; i < outer.size; ++i) {
    const int64_t bytes = i * size_of(problem.dtype);
    copy.from.alignment = alignment_after(problem.x, bytes * outer.in_x);
    copy.to.alignment = alignment_after(matrix, bytes * outer.in_matrix);
    parts.push_back({copy, bytes * outer.in_x, bytes * outer.in_matrix});
  }
  return parts;
}

/// The matrix takes the first `room` bytes of the workspace.
Executable wrap(Executable child, const std::vector<Part>& parts, bool writes_x, std::size_t room,
                Backend& backend) {
  std::vector<CopyFunction> copies;
  copies.reserve(parts.size());
  for (const Part& part : parts) copies.push_back(backend.build_copy(part.copy));
  const auto run = [=, run_child = std::move(child.run)](
                       const Operands& operands, std::byte* workspace, const Context& context) {
    const auto copy_all = [&](const void* from, void* to) {
      for (std::size_t i = 0; i < parts.size(); ++i) {
        copies[i](static_cast<const std::byte*>(from) + parts[i].from,
                  static_cast<std::byte*>(to) + parts[i].to, context);
      }
    };
    Operands inner = operands;
    inner.x = workspace;
    if (!writes_x) copy_all(operands.x, workspace);
    run_child(inner, workspace + room, context);
    if (writes_x) copy_all(workspace, operands.x);
  };
  return {run, room + child.workspace_size};
}

}  // namespace

Offer offer_patches(const Request& request) {
  const Problem& problem = request.problem;
  if (std::string reason = refusal(problem); !reason.empty()) return Offer::decline(reason);
  const Problem inner = pointwise_of(problem);
  const std::size_t room = room_for(inner, Operand::x);
  if (room > request.max_workspace)
    return Offer::decline("its copy would not fit in the workspace");
  std::vector<Part> parts = gathering_parts(problem, inner.x);
  if (parts.empty()) return Offer::decline("gathering the patches would take too many copies");

  const bool writes_x = problem.pass == Pass::data;
  if (writes_x) {
    for (Part& part : parts) {
      std::swap(part.copy.from, part.copy.to);
      std::swap(part.from, part.to);
    }
  }
  Backend& backend = backend_of(request.device);
  Offer offer{request.candidates_for(inner), "no solver takes the product"};
  for (Candidate& candidate : offer.candidates) {
    candidate.cost += kPassLatency * static_cast<double>(parts.size()) +
                      2 * static_cast<double>(room) / backend.bandwidth();
    candidate.build = [=, &backend, build_child = std::move(candidate.build)] {
      std::optional<Executable> child = build_child();
      return child ? std::optional(wrap(std::move(*child), parts, writes_x, room, backend)) : child;
    };
  }
  return offer;
}

}  // namespace faltung
