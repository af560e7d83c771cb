#include "backends/gpu/runtime/library.hpp"

#include <dlfcn.h>

#include "core/text.hpp"

namespace faltung::gpu {

Library::Library(std::initializer_list<const char*> names) {
  for (const int mode : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
    for (const char* name : names) {
      handle_ = dlopen(name, mode);
      name_ = name;
      if (handle_ != nullptr) return;
    }
  }
  const char* reason = dlerror();
  throw Error(
      concat("cannot load ", join(names, " or "), " (", reason != nullptr ? reason : "", ')'));
}

Library::Symbol Library::operator[](const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) throw Error(concat("cannot load ", name, " from ", name_));
  return {address};
}

}  // namespace faltung::gpu
