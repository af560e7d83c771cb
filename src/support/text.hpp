// Building the library's messages.
#pragma once

#include <algorithm>
#include <concepts>
#include <locale>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "faltung/error.hpp"

namespace faltung {

inline void append(std::string& text, std::string_view part) { text += part; }
inline void append(std::string& text, std::same_as<char> auto part) { text += part; }
template <std::integral Number>
  requires(sizeof(Number) > 1)
void append(std::string& text, Number part) {
  text += std::to_string(part);
}

/// As a stream writes them. Making one is slow, so text and whole numbers do without.
template <class... Parts>
std::string concat(const Parts&... parts) {
  if constexpr (requires(std::string text) { (append(text, parts), ...); }) {
    std::string text;
    (append(text, parts), ...);
    return text;
  } else {
    std::ostringstream text;
    text.imbue(std::locale::classic());  // A host's locale would put separators into numbers.
    (text << ... << parts);
    return text.str();
  }
}

template <class Range>
std::string join(const Range& items, std::string_view separator) {
  std::string text;
  std::string_view before;
  for (const auto& item : items) {
    text += concat(before, item);
    before = separator;
  }
  return text;
}

/// Sizes as a message shows them: "[8, 3, 32, 32]".
template <class Range>
std::string bracketed(const Range& items) {
  return concat('[', join(items, ", "), ']');
}

/// The parts between separators, empty ones included.
inline std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (std::size_t end = text.find(separator); end != std::string_view::npos;
       end = text.find(separator)) {
    parts.push_back(text.substr(0, end));
    text.remove_prefix(end + 1);
  }
  parts.push_back(text);
  return parts;
}

inline std::string lowercase(std::string_view text) {
  std::string lower(text);
  std::transform(lower.begin(), lower.end(), lower.begin(),
                 [](char c) { return std::tolower(c, std::locale::classic()); });
  return lower;
}

/// Throws the one form of complaint about an argument: "stride: expected at least 1, got 0".
template <class Got>
[[noreturn]] void reject(std::string_view argument, std::string_view expected, const Got& got) {
  throw ArgumentError(concat(argument, ": expected ", expected, ", got ", got));
}

}  // namespace faltung
