#include "cli/log_lines.hpp"

#include <algorithm>
#include <array>

#include "support/text.hpp"

namespace faltung::cli {
namespace {

constexpr auto kNowhere = std::string_view::npos;
constexpr std::array<std::string_view, 4> kPasses{"forward", "data", "weight", "backward"};
constexpr std::array<std::string_view, 4> kDTypes{"f32", "f64", "bf16", "f16"};

/// Takes the first of the words that ends the text off it. False if none does.
template <class Words>
bool take_last(std::string_view& text, const Words& words) {
  text = text.substr(0, text.find_last_not_of(" \t") + 1);
  const auto word = std::ranges::find_if(words, [&](auto each) { return text.ends_with(each); });
  if (word == words.end()) return false;
  text.remove_suffix(word->size());
  return true;
}

/// Where the last `PASS DTYPE n=` in the text starts.
std::size_t last_start(std::string_view text) {
  for (std::size_t batch = text.rfind("n="); batch != kNowhere; batch = text.rfind("n=")) {
    text = text.substr(0, batch);
    if (take_last(text, kDTypes) && take_last(text, kPasses)) return text.size();
  }
  return kNowhere;
}

/// A progress bar may start with `#` too, and so does a step's number in a container's build.
bool is_comment(std::string_view prefix) {
  const std::size_t first = prefix.find_first_not_of(" \t");
  return first != kNowhere && prefix[first] == '#' && prefix.find('%') == kNowhere &&
         prefix.find_first_of("#0123456789", first + 1) != first + 1;
}

}  // namespace

std::string without_escapes(std::string_view text) {
  // In ECMA-48, ESC and perhaps `[` come first, then parameters, and then one final byte.
  std::string plain;
  for (std::size_t escape = text.find('\x1b'); escape != kNowhere; escape = text.find('\x1b')) {
    plain += text.substr(0, escape);
    text.remove_prefix(escape + 1);
    const bool control = text.starts_with('[');
    if (control) text.remove_prefix(1);
    const char last_parameter = control ? '?' : '/';
    while (!text.empty() && text[0] >= ' ' && text[0] <= last_parameter) text.remove_prefix(1);
    // A sequence that a logged line has cut short must not take that line's first letter.
    if (std::ranges::any_of(kPasses, [&](auto pass) { return text.starts_with(pass); })) continue;
    if (!text.empty() && text[0] > last_parameter && text[0] <= '~') text.remove_prefix(1);
  }
  return plain += text;
}

std::vector<std::string_view> logged_problems(std::string_view line) {
  std::vector<std::string_view> problems;
  std::size_t begin = 0;
  for (std::size_t end = line.find('#'); end != kNowhere; end = line.find('#', begin)) {
    const std::string_view before = line.substr(begin, end - begin);
    const std::size_t start = last_start(before);
    if (start != kNowhere && !is_comment(line.substr(0, begin + start))) {
      problems.push_back(before.substr(start));
    }
    begin = end + 1;
  }
  return problems;
}

bool resembles_a_problem(std::string_view line) {
  if (line.find('=') == kNowhere) return false;
  std::string text = lowercase(line);
  std::ranges::replace(text, '\t', ' ');
  std::vector<std::string_view> words = split(text, ' ');
  std::erase(words, "");
  if (words.size() < 3) return false;
  const bool pass = std::ranges::find(kPasses, words[0]) != kPasses.end();
  const bool dtype = std::ranges::find(kDTypes, words[1]) != kDTypes.end();
  if (pass && dtype) return true;
  // With one of the two mistyped, or both, the fields have to tell.
  const auto has = [&](std::string_view field) {
    return std::ranges::any_of(words, [&](auto word) { return word.starts_with(field); });
  };
  return has("in=") && has("out=") && has("kernel=") &&
         (pass || dtype || (words[2].starts_with("n=") && (has("c=") || has("g="))));
}

}  // namespace faltung::cli
