// Shared libraries that are looked for at run time, so that one build runs with or without them.
#pragma once

#include <initializer_list>
#include <string>

namespace faltung::gpu {

/// Stays loaded for the life of the process.
class Library {
 public:
  /// Takes one that the process has loaded already, or else the first that the loader finds.
  /// Throws Error.
  Library(std::initializer_list<const char*> names);

  /// Converts to the function pointer that it initialises.
  struct Symbol {
    void* address;

    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };

  /// Throws Error.
  Symbol operator[](const char* name) const;

 private:
  void* handle_ = nullptr;
  std::string name_;
};

}  // namespace faltung::gpu
