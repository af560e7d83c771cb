// Shared libraries that are looked for at run time, so that one build runs with or without them.
#pragma once

#include <string>
#include <vector>

namespace faltung::gpu {

/// Stays loaded for the life of the process.
class Library {
 public:
  /// Takes one that the process has loaded already, or else the first that the loader finds.
  /// Throws UnsupportedError.
  explicit Library(const std::vector<std::string>& names);

  static bool is_loaded(const std::string& name);

  /// Converts to the function pointer that it initialises.
  struct Symbol {
    void* address;

    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };

  /// Throws UnsupportedError.
  Symbol operator[](const char* name) const;
  /// Null if this version of the library lacks it.
  [[nodiscard]] Symbol if_present(const char* name) const;

  /// A digest that tells this build of the library from others, wherever it is installed. Its
  /// file is found through any one of its functions.
  [[nodiscard]] std::string build_digest(const char* function) const;

 private:
  void* handle_ = nullptr;
  std::string name_;
};

}  // namespace faltung::gpu
