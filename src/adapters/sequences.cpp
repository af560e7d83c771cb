// The adapters for histories and segments.
#include "adapters/adapters.hpp"
#include "adapters/stages.hpp"
#include "backends/gap_repair.hpp"

namespace faltung {
namespace {

using Kind = SequenceMap::Kind;

Operands unchanged(const Operands& operands, std::byte* /*workspace*/) { return operands; }

Segments segments_of(const Problem& problem, Operand operand) {
  const Axis& axis = problem.axes.at(sequence_axis(problem));
  const auto count = static_cast<int>(std::max<int64_t>(problem.segments, 1));
  if (operand == Operand::x) return {.count = count, .length = axis.in};
  return {.count = count, .length = axis.out, .stride = axis.stride};
}

/// One of x and y, and its joined copy in the workspace.
class JoinedCopy {
 public:
  JoinedCopy(const Request& request, const Problem& inner, Operand operand, const SequenceMap& map,
             std::size_t place)
      : request_(request), inner_(inner), operand_(operand), map_(map), place_(place) {}

  /// An output is copied in only if the pass accumulates.
  void add_copy_in(std::vector<Stage>& stages) const {
    const Problem& outer = request_.problem;
    if (is_written(outer, operand_) && !outer.accumulate) return;
    const Gather gather{outer.dtype,
                        view(inner_, operand_).sizes,
                        2 + sequence_axis(outer),
                        map_,
                        member(outer, operand_),
                        layout_of(outer, Operand::history),
                        member(inner_, operand_)};
    stages.push_back(
        {{gathering(gather, request_.device)},
         [operand = operand_, place = place_](const Operands& outer, std::byte* workspace) {
           return Operands{.x = member(outer, operand),
                           .y = workspace + place,
                           .segments = outer.segments,
                           .history = outer.history};
         }});
  }

  void add_copies_out(std::vector<Stage>& stages) const {
    if (!is_written(request_.problem, operand_)) return;
    stages.push_back(copy_out(Kind::pack, operand_));
    if (map_.has_history) stages.push_back(copy_out(Kind::history, Operand::history));
  }

 private:
  [[nodiscard]] Stage copy_out(Kind kind, Operand target) const {
    const Problem& outer = request_.problem;
    Gather gather{outer.dtype,
                  view(outer, target).sizes,
                  2 + sequence_axis(outer),
                  map_,
                  member(inner_, operand_),
                  {},
                  layout_of(outer, target)};
    gather.map.kind = kind;
    return {{gathering(gather, request_.device)},
            [target, place = place_](const Operands& outer, std::byte* workspace) {
              return Operands{
                  .x = workspace + place, .y = member(outer, target), .segments = outer.segments};
            }};
  }

  const Request& request_;
  const Problem& inner_;
  Operand operand_;
  SequenceMap map_;
  std::size_t place_;
};

GapRepair gap_repair_of(const Problem& joined, int along, const SequenceMap& of_y,
                        const Layout& before) {
  const auto strides = [](const Layout& layout) {
    const auto& [depth, height, width] = layout.spatial;
    return GapRepair::Strides{layout.outer, layout.channel, {depth, height, width}};
  };
  GapRepair repair{.groups = joined.groups,
                   .in_channels = joined.in_channels,
                   .out_channels = joined.out_channels,
                   .along = along,
                   .map = of_y,
                   .x = strides(joined.x),
                   .w = strides(joined.w),
                   .y = strides(joined.y),
                   .before = strides(before),
                   .writes_w = joined.pass == Pass::weight,
                   .accumulates = joined.accumulate};
  std::ranges::transform(joined.axes, repair.axes, [](const Axis& axis) {
    const auto& [in, out, kernel, stride, dilation, pad, mode] = axis;
    return GapRepair::Axis{
        in, out, kernel, stride, dilation, pad, static_cast<GapRepair::Mode>(mode)};
  });
  return repair;
}

/// Follows the last stage, a data or weight pass on joined sequences, with its repair. If that pass
/// accumulates, what it adds to is first saved at `place` in the workspace.
void add_gap_repair(std::vector<Stage>& stages, const Request& request, const Problem& joined,
                    const SequenceMap& of_y, std::size_t place) {
  const auto of_pass = stages.back().operands;
  const Operand target = written(joined);
  const Layout before = dense_layout(joined, target, Channels::first);
  if (joined.accumulate) {
    const View::Extents sizes = view(joined, target).sizes;
    const Gather copy{.dtype = joined.dtype,
                      .sizes = sizes,
                      .map = {.segments = {.length = sizes[2]}},
                      .x = member(joined, target),
                      .y = before};
    const auto of_copy = [=](const Operands& outer, std::byte* workspace) {
      const Operands operands = of_pass(outer, workspace);
      return Operands{.x = member(operands, target), .y = workspace + place};
    };
    stages.insert(stages.end() - 1, {{gathering(copy, request.device)}, of_copy});
  }
  const auto build = [&backend = backend_of(request.device), dtype = joined.dtype,
                      repair =
                          gap_repair_of(joined, sequence_axis(request.problem), of_y, before)] {
    return backend.build_gap_repair(repair, dtype);
  };
  stages.push_back(
      {{{.cost = kPassLatency, .build = build}}, [=](const Operands& outer, std::byte* workspace) {
         Operands operands = of_pass(outer, workspace);
         operands.residual = workspace + place;
         return operands;
       }});
}

/// The problem on the windows that reach the history, which are the first so many.
Problem head_of(Problem problem, int64_t windows) {
  Axis& axis = problem.axes.at(sequence_axis(problem));
  axis.out = windows;
  axis.in = (windows - 1) * axis.stride + 1;
  return problem;
}

/// The data pass has no need to join anything: the history's gradient is a data pass of its own.
Offer offer_history_gradient(const Request& request, int64_t windows) {
  Problem body = request.problem;
  body.history.reset();
  Problem head = body;
  head.x = layout_of(request.problem, Operand::history);
  Axis& axis = head.axes.at(sequence_axis(head));
  axis.in = std::exchange(axis.pad, 0);
  axis.out = windows;
  const auto of_head = [](Operands operands, std::byte*) {
    operands.x = operands.history;
    return operands;
  };
  return offer_stages(
      request, {{request.candidates_for(body), unchanged}, {request.candidates_for(head), of_head}},
      0);
}

}  // namespace

Offer offer_next_history(const Request& request) {
  const Problem& problem = request.problem;
  if (!problem.next_history) return Offer::decline("the problem has no next history");
  const Axis& axis = problem.axes.at(sequence_axis(problem));
  const SequenceMap map{.kind = Kind::ends,
                        .segments = segments_of(problem, Operand::x),
                        .lead = axis.pad,
                        .has_history = problem.history.has_value(),
                        .replicates = axis.padding_mode == PaddingMode::replicate};
  const Gather gather{
      problem.dtype, view(problem, Operand::next_history).sizes, 2 + sequence_axis(problem), map,
      problem.x,     layout_of(problem, Operand::history),       *problem.next_history};
  const auto of_gather = [](Operands operands, std::byte*) {
    operands.y = operands.next_history;
    return operands;
  };
  Problem inner = problem;
  inner.next_history.reset();
  return offer_stages(request,
                      {{request.candidates_for(inner), unchanged},
                       {{gathering(gather, request.device)}, of_gather}},
                      0);
}

Offer offer_history(const Request& request) {
  const Problem& problem = request.problem;
  if (!problem.history) return Offer::decline("the problem has no history");
  const int along = sequence_axis(problem);
  const Axis& axis = problem.axes.at(along);
  const int64_t windows = std::min(ceil_div(axis.pad, axis.stride), axis.out);
  if (problem.pass == Pass::data) return offer_history_gradient(request, windows);
  if (windows == axis.out || is_empty(problem))
    return Offer::decline("every window reaches the history");

  Piece body{problem};
  const int64_t skipped = windows * axis.stride - axis.pad;
  body.x_offset = skipped * problem.x.spatial.at(along) * size_of(problem.dtype);
  body.y_offset = windows * problem.y.spatial.at(along) * size_of(problem.dtype);
  body.problem.x.alignment = alignment_after(problem.x, body.x_offset);
  body.problem.y.alignment = alignment_after(problem.y, body.y_offset);
  body.problem.axes.at(along) = {axis.in - skipped, axis.out - windows, axis.kernel, axis.stride,
                                 axis.dilation};
  body.problem.history.reset();
  Problem head = head_of(problem, windows);
  head.accumulate |= problem.pass == Pass::weight;
  const auto of_body = [body](const Operands& operands, std::byte*) {
    return body.within(operands);
  };
  return offer_stages(
      request,
      {{request.candidates_for(body.problem), of_body}, {request.candidates_for(head), unchanged}},
      0);
}

Offer offer_join(const Request& request) {
  const Problem& problem = request.problem;
  if (!has_sequences(problem)) return Offer::decline("the problem has no history or segments");
  Problem inner = problem;
  inner.segments = 0;
  inner.history.reset();
  Axis& axis = inner.axes.at(sequence_axis(problem));
  // A gap of whole strides leaves each segment's windows where they were.
  const int64_t gap = round_up(axis.pad, axis.stride);
  const SequenceMap of_x{.segments = segments_of(problem, Operand::x),
                         .lead = axis.pad,
                         .gap = gap,
                         .has_history = problem.history.has_value()};
  const SequenceMap of_y{.segments = segments_of(problem, Operand::y), .gap = gap / axis.stride};
  const Checked growth = (Checked(of_x.segments.count) * gap + axis.in) * size_of(problem.dtype);
  for (const Operand operand : {Operand::x, Operand::y}) {
    View slice = view(problem, operand);
    slice.sizes.at(2 + sequence_axis(problem)) = 1;
    if (!(growth * slice.elements()).value())
      return Offer::decline("its copies would be too large");
  }
  axis = {of_x.joined_length(), of_y.joined_length(), axis.kernel, axis.stride, axis.dilation};

  // With one sequence in each row, y has no gaps, and stays where it is.
  const bool joins_y = problem.segments > 1;
  inner.x = dense_layout(inner, Operand::x, nearest_order(problem, Operand::x));
  if (joins_y) inner.y = dense_layout(inner, Operand::y, nearest_order(problem, Operand::y));
  const std::size_t y_place = room_for(inner, Operand::x);
  std::vector<JoinedCopy> copies{{request, inner, Operand::x, of_x, 0}};
  if (joins_y) copies.emplace_back(request, inner, Operand::y, of_y, y_place);

  std::vector<Stage> stages;
  for (const JoinedCopy& copy : copies) copy.add_copy_in(stages);
  std::size_t child = stages.size();
  stages.push_back({request.candidates_for(inner), [=](Operands operands, std::byte* workspace) {
                      operands.x = workspace;
                      if (joins_y) operands.y = workspace + y_place;
                      return operands;
                    }});
  std::size_t room = y_place + (joins_y ? room_for(inner, Operand::y) : 0);
  if (joins_y && problem.pass != Pass::forward && !is_empty(problem)) {
    add_gap_repair(stages, request, inner, of_y, room);
    child = stages.size() - 2;
    if (problem.accumulate) room += room_for(inner, written(inner));
  }
  for (const JoinedCopy& copy : copies) copy.add_copies_out(stages);
  return offer_stages(request, stages, child, room);
}

}  // namespace faltung
