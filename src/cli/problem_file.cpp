#include "cli/problem_file.hpp"

#include <algorithm>
#include <array>
#include <unordered_set>
#include <utility>

#include "cli/log_lines.hpp"
#include "support/text.hpp"

namespace faltung::cli {
namespace {

constexpr std::size_t kMaxFaults = 10;

std::string normalised(std::string text) {
  // Problems are ASCII. No UTF-8 holds these bytes, and without them ASCII in UTF-16 reads the
  // same.
  std::erase_if(text, [](char byte) { return byte == '\0' || byte == '\xfe' || byte == '\xff'; });
  text = without_escapes(text);
  constexpr std::array<std::pair<std::string_view, std::string_view>, 4> kSpellings{{
      {"\r\n", "\n"},
      {"\xef\xbb\xbf", ""},  // A byte order mark, which joined files have in the middle too.
      {"\xc2\xa0", " "},     // A no-break space.
      {"\xc3\x97", "x"},     // A multiplication sign.
  }};
  for (const auto& [from, to] : kSpellings) {
    std::string replaced;
    std::size_t done = 0;
    for (std::size_t at = text.find(from); at != std::string::npos; at = text.find(from, done)) {
      replaced.append(text, done, at - done).append(to);
      done = at + from.size();
    }
    text = replaced.append(text, done);
  }
  return text;
}

struct Line {
  std::size_t number;
  std::string_view text;
};

/// A carriage return parts lines too. It counts for their numbers only in a file with no other
/// ending, since in a log it is a progress bar that redraws itself.
std::vector<Line> lines_of(std::string_view contents) {
  const bool only_returns = contents.find('\n') == std::string_view::npos;
  std::vector<Line> lines;
  std::size_t number = 0;
  for (const std::string_view row : split(contents, only_returns ? '\r' : '\n')) {
    ++number;
    for (const std::string_view text : split(row, '\r')) lines.push_back({number, text});
  }
  return lines;
}

bool has_log_mark(const Line& line) { return line.text.find(kLogMark) != std::string_view::npos; }

std::string_view before_comment(const Line& line) {
  return line.text.substr(0, line.text.find('#'));
}

bool is_blank(std::string_view text) {
  return text.find_first_not_of(" \t\f\v") == std::string_view::npos;
}

class Reader {
 public:
  explicit Reader(std::string_view name) : name_(name) {}

  void read_typed(const Line& line) {
    if (!is_blank(before_comment(line))) take(before_comment(line), line, /*must_parse=*/true);
  }

  /// A line that was cut at either end of the log is no mistake of the user's.
  void read_logged(const Line& line, bool may_be_cut) {
    const std::vector<std::string_view> logged = logged_problems(line.text);
    const std::string_view typed = before_comment(line);
    const bool resembles = resembles_a_problem(typed);
    for (const std::string_view text : logged) take(text, line, has_log_mark(line) || resembles);
    if (logged.empty() && resembles) take(typed, line, !may_be_cut);
  }

  [[nodiscard]] std::vector<Problem> problems() const {
    if (!faults_.empty()) throw ArgumentError(join(faults_, "\n"));
    if (problems_.empty()) reject(name_, "at least one problem", "none");
    return problems_;
  }

 private:
  void take(std::string_view text, const Line& line, bool must_parse) {
    if (faults_.size() == kMaxFaults) return;
    try {
      const Problem problem = parse_problem(text);
      if (seen_.insert(to_string(problem)).second) problems_.push_back(problem);
    } catch (const ArgumentError& error) {
      if (must_parse) faults_.push_back(concat(name_, ':', line.number, ": ", error.what()));
    }
  }

  std::string_view name_;
  std::vector<Problem> problems_;
  std::unordered_set<std::string> seen_;
  std::vector<std::string> faults_;
};

}  // namespace

std::vector<Problem> parse_problem_file(std::string_view name, std::string_view bytes) {
  const std::string contents = normalised(std::string(bytes));
  const std::vector<Line> lines = lines_of(contents);
  const bool is_log = std::ranges::any_of(lines, [](const Line& line) {
    return has_log_mark(line) && !logged_problems(line.text).empty();
  });
  // Lines that were picked from a log, or typed among those, have nothing else between them.
  const bool is_whole_log = std::ranges::any_of(lines, [](const Line& line) {
    const std::string_view typed = before_comment(line);
    return is_blank(typed) ? line.text.starts_with(kLogDetail) : !resembles_a_problem(typed);
  });
  Reader reader(name);
  for (const Line& line : lines) {
    if (is_log) {
      const bool at_an_end = &line == &lines.back() || (line.number == 1 && has_log_mark(line));
      reader.read_logged(line, is_whole_log && at_an_end);
    } else {
      reader.read_typed(line);
    }
  }
  return reader.problems();
}

}  // namespace faltung::cli
