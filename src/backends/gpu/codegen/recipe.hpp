// The options of a stored recipe, such as "async,box=2x8x16,splits=44", as a guide through a
// family's enumeration of its tilings. Each loop there skips the choices that the recipe rules out,
// so a warm start searches nothing, and finds its kernel however the cost model ranks it.
#pragma once

#include <charconv>
#include <map>
#include <string>
#include <string_view>

#include "faltung/tensor.hpp"
#include "support/text.hpp"

namespace faltung::gpu {

class Recipe {
 public:
  /// With no text it rules nothing out. Other text may come from a damaged file.
  explicit Recipe(std::string_view text = {}, bool is_exhaustive = false)
      : text_(text), is_exhaustive_(is_exhaustive) {
    for (const std::string_view option : split(text, ',')) {
      Dims& numbers = numbers_[std::string(option.substr(0, option.find('=')))];
      const char* const end = std::to_address(option.end());
      for (const char* at = std::to_address(option.begin()); at != end;) {
        std::int64_t number = 0;
        const char* const next = std::from_chars(at, end, number).ptr;
        if (next != at) numbers.insert(numbers.begin(), number);
        at = std::max(next, at + 1);
      }
    }
  }

  /// An open recipe that keeps this one's other options.
  [[nodiscard]] Recipe without(const std::string& option) const {
    Recipe looser = *this;
    looser.text_.clear();
    looser.numbers_.erase(option);
    return looser;
  }

  /// Whether it asks for a list, and not for one program.
  [[nodiscard]] bool is_open() const { return text_.empty(); }
  [[nodiscard]] bool allows_all() const { return text_.empty() && numbers_.empty(); }
  /// Whether an open recipe asks for a long list.
  [[nodiscard]] bool is_exhaustive() const { return is_exhaustive_; }
  [[nodiscard]] const std::string& text() const { return text_; }

  /// The numbers that an open recipe keeps for an option, from the last to the first.
  [[nodiscard]] Dims kept(std::string_view option) const {
    const auto found = numbers_.find(option);
    return is_open() && found != numbers_.end() ? found->second : Dims();
  }

  /// False if the option has another number in that place, counted from its last, which is 0. So
  /// along the axes, the width is in place 0 and the depth in place 2.
  [[nodiscard]] bool allows(std::string_view option, std::int64_t number,
                            std::size_t place = 0) const {
    if (allows_all()) return true;
    const auto found = numbers_.find(option);
    return found == numbers_.end() || place >= found->second.size() ||
           found->second[place] == number;
  }

 private:
  std::string text_;
  bool is_exhaustive_;
  std::map<std::string, Dims, std::less<>> numbers_;  // From the last to the first.
};

}  // namespace faltung::gpu
