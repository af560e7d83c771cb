#include "backends/gpu/runtime/library.hpp"

#include <dlfcn.h>

#include <filesystem>
#include <fstream>

#include "support/disk_cache.hpp"
#include "support/text.hpp"

namespace faltung::gpu {

Library::Library(const std::vector<std::string>& names) {
  for (const int mode : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
    for (const std::string& name : names) {
      handle_ = dlopen(name.c_str(), mode);
      name_ = name;
      if (handle_ != nullptr) return;
    }
  }
  const char* reason = dlerror();
  throw UnsupportedError(
      concat("cannot load ", join(names, " or "), " (", reason != nullptr ? reason : "", ')'));
}

bool Library::is_loaded(const std::string& name) {
  return dlopen(name.c_str(), RTLD_NOW | RTLD_NOLOAD) != nullptr;
}

Library::Symbol Library::operator[](const char* name) const {
  const Symbol symbol = if_present(name);
  if (symbol.address == nullptr) {
    throw UnsupportedError(concat("cannot load ", name, " from ", name_));
  }
  return symbol;
}

Library::Symbol Library::if_present(const char* name) const { return {dlsym(handle_, name)}; }

std::string Library::build_digest(const char* function) const {
  // The start of the file has the build ID, if there is one, and the addresses of the symbols.
  // Reading all of NVRTC's 100 MB would slow every start.
  constexpr std::streamsize kHeadBytes = 64 << 10;
  Dl_info loaded{};
  dladdr((*this)[function].address, &loaded);
  std::error_code ignored;
  const std::filesystem::path path = std::filesystem::canonical(loaded.dli_fname, ignored);
  std::string head(kHeadBytes, '\0');
  std::ifstream(path, std::ios::binary).read(head.data(), kHeadBytes);
  return digest(concat(path.filename(), std::filesystem::file_size(path, ignored), head));
}

}  // namespace faltung::gpu
