// The text form of a Problem, which logs, errors, tests and stored files share:
//
//   PASS DTYPE n=N g=G c=C k=K in=AXES out=AXES kernel=AXES stride=AXES dilation=AXES pad=AXES
//              padding_mode=MODES x=LAYOUT w=LAYOUT y=LAYOUT bias=x|y bias_stride=S accumulate
//              residual=LAYOUT activation=NAME slope=NUMBER segments=COUNT history=LAYOUT
//              next_history=LAYOUT dx=LAYOUT dw=LAYOUT db=LAYOUT dhistory=LAYOUT
//              moments[=sample] prologue=NAME prologue_slope=NUMBER affine[=sample] primal=LAYOUT
//
// AXES is one value for each axis, such as 56x56, or one for all. MODES is the same with
// commas, such as zeros,circular. LAYOUT is `first`, `last` or the
// strides, such as 600,1,60,6, with `@4` after it if the address is less than fully aligned.
// The bias has such a mark only if its address is not aligned to its elements.
#include <algorithm>
#include <array>
#include <charconv>
#include <iterator>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "faltung/problem.hpp"
#include "problem/activation.hpp"
#include "problem/shape.hpp"
#include "support/text.hpp"

namespace faltung {
namespace {

constexpr std::array<std::string_view, 4> kPassNames{"forward", "data", "weight", "backward"};
constexpr std::array<std::string_view, 4> kDTypeNames{"f32", "f64", "bf16", "f16"};
constexpr std::array<std::string_view, 4> kModeNames{"zeros", "reflect", "replicate", "circular"};

struct CountField {
  std::string_view name;
  int64_t Problem::* value;
};
constexpr std::array<CountField, 4> kCountFields{{{"n", &Problem::batch},
                                                  {"g", &Problem::groups},
                                                  {"c", &Problem::in_channels},
                                                  {"k", &Problem::out_channels}}};

struct AxisField {
  std::string_view name;
  int64_t Axis::* value;
  bool required;
};
constexpr std::array<AxisField, 6> kAxisFields{{{"in", &Axis::in, true},
                                                {"out", &Axis::out, true},
                                                {"kernel", &Axis::kernel, true},
                                                {"stride", &Axis::stride, false},
                                                {"dilation", &Axis::dilation, false},
                                                {"pad", &Axis::pad, false}}};

std::string alignment_text(int alignment) {
  return alignment == Layout::kFullAlignment ? "" : concat('@', alignment);
}

std::string per_text(std::string_view name, Per per) {
  return per == Per::none ? "" : concat(' ', name, per == Per::sample ? "=sample" : "");
}

std::string layout_text(const Problem& problem, Operand operand) {
  const Layout layout = layout_of(problem, operand);
  std::string text;
  if (is_dense(problem, operand, Channels::first)) {
    text = "first";
  } else if (is_dense(problem, operand, Channels::last)) {
    text = "last";
  } else {
    Dims strides{layout.outer, layout.channel};
    strides.insert(strides.end(), layout.spatial.end() - spatial_rank(problem),
                   layout.spatial.end());
    text = join(strides, ",");
  }
  return text + alignment_text(layout.alignment);
}

int64_t parse_integer(std::string_view field, std::string_view text) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) {
    reject(field, "a 64-bit integer", concat('"', text, '"'));
  }
  return value;
}

/// Apple's library has no `from_chars` for these before macOS 26.
double parse_real(std::string_view field, const std::string& text) {
  std::istringstream stream(text);
  stream.imbue(std::locale::classic());
  double value = 0;
  if (!(stream >> value) || !stream.eof()) reject(field, "a number", concat('"', text, '"'));
  return value;
}

/// The enumerator that has the word's place among `names`.
template <class Enum>
Enum parse_word(std::string_view field, std::string_view word,
                std::span<const std::string_view> names) {
  const auto found = std::ranges::find(names, word);
  if (found == names.end()) {
    reject(field, concat(join(names.first(names.size() - 1), ", "), " or ", names.back()),
           concat('"', word, '"'));
  }
  return static_cast<Enum>(found - names.begin());
}

Dims parse_integers(std::string_view field, std::string_view text, char separator) {
  Dims values;
  for (const std::string_view part : split(text, separator)) {
    values.push_back(parse_integer(field, part));
  }
  return values;
}

/// The words of a line, with any space around `=`, `,`, `@` and the x of "56 x 56" taken out.
std::vector<std::string> words_of(std::string_view text) {
  const auto is_joiner = [](char c) { return c == '=' || c == ',' || c == '@'; };
  const auto is_digit = [](char c) { return c >= '0' && c <= '9'; };
  std::istringstream stream(lowercase(text));
  const std::vector<std::string> pieces(std::istream_iterator<std::string>(stream), {});
  std::vector<std::string> words;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    const std::string& piece = pieces[i];
    const std::string ahead = i + 1 < pieces.size() ? piece + pieces[i + 1] : piece;
    const char last = words.empty() ? ' ' : words.back().back();
    const bool times = (is_digit(last) && ahead[0] == 'x' && is_digit(ahead[1])) ||
                       (last == 'x' && is_digit(piece[0]));
    if (!words.empty() && (times || is_joiner(last) || is_joiner(piece[0]))) {
      words.back() += piece;
    } else {
      words.push_back(piece);
    }
  }
  return words;
}

/// The fields after the pass and the dtype. Each is taken once, so what is left over is unknown.
class Fields {
 public:
  void add(const std::string& word) {
    const std::size_t equals = word.find('=');
    const std::string name = word.substr(0, equals);
    const std::string value = equals == std::string::npos ? "" : word.substr(equals + 1);
    if (!values_.emplace(name, value).second) reject(name, "one value", "two");
  }

  std::optional<std::string> take(std::string_view name) {
    auto node = values_.extract(std::string(name));
    return node ? std::optional(std::move(node.mapped())) : std::nullopt;
  }

  /// Whether a field that has no value is there.
  bool take_flag(std::string_view name) {
    const std::optional<std::string> value = take(name);
    if (value && !value->empty()) reject(name, "no value", concat('"', *value, '"'));
    return value.has_value();
  }

  Per take_per(std::string_view name) {
    const std::optional<std::string> value = take(name);
    if (!value) return Per::none;
    if (value->empty()) return Per::channel;
    if (*value != "sample") reject(name, "no value, or sample", concat('"', *value, '"'));
    return Per::sample;
  }

  Activation take_activation(std::string_view name, std::string_view slope_name) {
    const std::string kind = take(name).value_or("none");
    Activation activation = std::string_view(kind);
    if (const auto slope = take(slope_name)) {
      if (activation.kind != Activation::Kind::leaky_relu)
        reject(slope_name, "none without leaky_relu", *slope);
      activation.slope = parse_real(slope_name, *slope);
    }
    return activation;
  }

  void require_none_left() const {
    if (values_.empty()) return;
    reject(
        "problem",
        "the fields n, g, c, k, in, out, kernel, stride, dilation, pad, padding_mode, x, w, y, "
        "bias, bias_stride, accumulate, residual, activation, slope, segments, history, "
        "next_history, dx, dw, db, dhistory, moments, prologue, prologue_slope, affine and primal",
        concat('"', values_.begin()->first, '"'));
  }

 private:
  std::map<std::string, std::string> values_;
};

/// Sets one field of the axes in use, from a value for each or one for all.
template <class Value>
void set_axes(Problem& problem, std::size_t rank, std::string_view name, Value Axis::* field,
              const std::vector<Value>& values) {
  if (values.size() != 1 && values.size() != rank) {
    reject(name, concat("one value or ", rank), values.size());
  }
  for (std::size_t i = 0; i < rank; ++i) {
    problem.axes[3 - rank + i].*field = values[values.size() == 1 ? 0 : i];
  }
}

/// Returns the rank, which `in` sets.
std::size_t parse_axes(Fields& fields, Problem& problem) {
  std::size_t rank = 0;
  for (const AxisField& field : kAxisFields) {
    const auto text = fields.take(field.name);
    if (!text && field.required) reject(field.name, "a value such as 7x7", "none");
    if (!text) continue;
    const Dims values = parse_integers(field.name, *text, 'x');
    if (rank == 0) rank = values.size();
    if (rank > 3) reject(field.name, "one to three axes", rank);
    set_axes(problem, rank, field.name, field.value, values);
  }
  const std::string words = fields.take("padding_mode").value_or("zeros");
  std::vector<PaddingMode> modes;
  for (const std::string_view word : split(words, ',')) {
    modes.push_back(parse_word<PaddingMode>("padding_mode", word, kModeNames));
  }
  set_axes(problem, rank, "padding_mode", &Axis::padding_mode, modes);
  return rank;
}

/// What follows the `@` in a field's value.
int parse_alignment(std::string_view field, std::string_view text) {
  const std::size_t at = text.find('@');
  if (at == std::string_view::npos) return Layout::kFullAlignment;
  const int64_t alignment = parse_integer(field, text.substr(at + 1));
  if (alignment < 1 || alignment > 4096) reject(field, "an alignment of 1 to 4096", alignment);
  return static_cast<int>(alignment);
}

Layout parse_layout(std::string_view text, const Problem& problem, Operand operand,
                    std::size_t rank) {
  const std::string_view name = to_string(operand);
  const std::string_view order = text.substr(0, text.find('@'));
  Layout layout;
  if (order == "first" || order == "last") {
    layout = dense_layout(problem, operand, order == "first" ? Channels::first : Channels::last);
  } else {
    if (static_cast<std::size_t>(std::count(order.begin(), order.end(), ',')) != rank + 1) {
      reject(name, concat("first, last or ", rank + 2, " strides"), concat('"', order, '"'));
    }
    const Dims strides = parse_integers(name, order, ',');
    layout.outer = strides[0];
    layout.channel = strides[1];
    std::copy_backward(strides.begin() + 2, strides.end(), layout.spatial.end());
  }
  layout.alignment = parse_alignment(name, text);
  return layout;
}

}  // namespace

std::string to_string(const Problem& problem) {
  std::string text =
      concat(kPassNames.at(static_cast<std::size_t>(problem.pass)), ' ', to_string(problem.dtype));
  for (const CountField& field : kCountFields) {
    text += concat(' ', field.name, '=', problem.*field.value);
  }
  for (const AxisField& field : kAxisFields) {
    Dims values;
    for (int axis = 3 - spatial_rank(problem); axis < 3; ++axis) {
      values.push_back(problem.axes[axis].*field.value);
    }
    const auto is_default = [&](int64_t value) { return value == Axis{}.*field.value; };
    if (field.required || !std::all_of(values.begin(), values.end(), is_default)) {
      text += concat(' ', field.name, '=', join(values, "x"));
    }
  }
  if (has_padding_modes(problem)) {
    std::vector<std::string_view> modes;
    for (const Axis& axis : std::span(problem.axes).last(spatial_rank(problem))) {
      modes.push_back(kModeNames.at(static_cast<std::size_t>(axis.padding_mode)));
    }
    text += concat(" padding_mode=", join(modes, ","));
  }
  for (const Operand operand : kFactors) {
    text += concat(' ', to_string(operand), '=', layout_text(problem, operand));
  }
  if (problem.bias != Bias::none) {
    text += concat(" bias=", to_string(biased(problem)), alignment_text(problem.bias_alignment));
  }
  if (problem.bias_stride != 1) text += concat(" bias_stride=", problem.bias_stride);
  if (problem.accumulate) text += " accumulate";
  text += per_text("moments", problem.moments) + per_text("affine", problem.affine);
  if (problem.prologue) text += " prologue=" + to_string(problem.prologue, "prologue_slope");
  if (problem.segments > 0) text += concat(" segments=", problem.segments);
  for (const Operand operand : kOptionalOperands) {
    if (lacks(problem, operand)) continue;
    text += concat(' ', to_string(operand), '=', layout_text(problem, operand));
  }
  if (problem.activation) text += concat(" activation=", to_string(problem.activation));
  return text;
}

Problem parse_problem(std::string_view text) {
  std::vector<std::string> words = words_of(text);
  words.resize(std::max<std::size_t>(words.size(), 2));
  Problem problem{.pass = parse_word<Pass>("pass", words[0], kPassNames),
                  .dtype = parse_word<DType>("dtype", words[1], kDTypeNames)};

  Fields fields;
  std::for_each(words.begin() + 2, words.end(), [&](const auto& word) { fields.add(word); });
  for (const CountField& field : kCountFields) {
    problem.*field.value = parse_integer(field.name, fields.take(field.name).value_or("1"));
  }
  const std::size_t rank = parse_axes(fields, problem);
  problem.segments = parse_integer("segments", fields.take("segments").value_or("0"));
  Problem extents = problem;
  extents.pass = Pass::forward;
  canonical(extents);  // The dense layouts below multiply the extents, so check those first.
  for (const Operand operand : kFactors) {
    const std::string layout = fields.take(to_string(operand)).value_or("first");
    member(problem, operand) = parse_layout(layout, problem, operand, rank);
  }
  if (const auto bias = fields.take("bias")) {
    const std::string along = bias->substr(0, bias->find('@'));
    if (along != "x" && along != "y") reject("bias", "x or y", concat('"', *bias, '"'));
    problem.bias = along == "x" ? Bias::x : Bias::y;
    problem.bias_alignment = parse_alignment("bias", *bias);
  }
  problem.bias_stride = parse_integer("bias_stride", fields.take("bias_stride").value_or("1"));
  problem.accumulate = fields.take_flag("accumulate");
  problem.moments = fields.take_per("moments");
  problem.affine = fields.take_per("affine");
  for (const Operand operand : kOptionalOperands) {
    const auto layout = fields.take(to_string(operand));
    if (!layout) continue;
    (problem.*optional_layout(operand)).emplace();  // Now it has sizes.
    set_layout(problem, operand, parse_layout(*layout, problem, operand, rank));
  }
  problem.activation = fields.take_activation("activation", "slope");
  problem.prologue = fields.take_activation("prologue", "prologue_slope");
  fields.require_none_left();
  return canonical(problem);
}

}  // namespace faltung
