#include "cli/problem_file.hpp"

#include <array>
#include <unordered_set>
#include <utility>

#include "core/text.hpp"

namespace faltung::cli {
namespace {

constexpr std::size_t kMostFaults = 10;

/// Problems are ASCII, so whatever else a UTF-16 file holds is in a comment or is a mistake.
std::string from_utf16(std::string_view bytes) {
  const bool little_endian = bytes.front() == '\xff';
  std::string text;
  for (std::size_t i = 2; i + 1 < bytes.size(); i += 2) {
    const auto low = static_cast<unsigned char>(bytes[i + (little_endian ? 0 : 1)]);
    const auto high = static_cast<unsigned char>(bytes[i + (little_endian ? 1 : 0)]);
    text += high == 0 && low < 0x80 ? static_cast<char>(low) : '?';
  }
  return text;
}

std::string normalised(std::string_view bytes) {
  const bool utf16 = bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff");
  std::string text = utf16 ? from_utf16(bytes) : std::string(bytes);
  constexpr std::array<std::pair<std::string_view, std::string_view>, 5> kSpellings{{
      {"\r\n", "\n"},
      {"\r", "\n"},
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

}  // namespace

std::vector<Problem> parse_problem_file(std::string_view name, std::string_view bytes) {
  const std::string contents = normalised(bytes);
  std::vector<Problem> problems;
  std::unordered_set<std::string> seen;
  std::vector<std::string> faults;
  int number = 0;
  for (std::string_view line : split(contents, '\n')) {
    ++number;
    line = line.substr(0, line.find('#'));
    if (line.find_first_not_of(" \t\f\v") == std::string_view::npos) continue;
    try {
      const Problem problem = parse_problem(line);
      if (seen.insert(to_string(problem)).second) problems.push_back(problem);
    } catch (const ArgumentError& error) {
      faults.push_back(concat(name, ':', number, ": ", error.what()));
      if (faults.size() == kMostFaults) break;
    }
  }
  if (!faults.empty()) throw ArgumentError(join(faults, "\n"));
  if (problems.empty()) reject(name, "at least one problem", "none");
  return problems;
}

}  // namespace faltung::cli
