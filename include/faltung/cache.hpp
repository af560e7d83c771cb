#pragma once

#include <filesystem>

#include "faltung/export.h"

namespace faltung {

/// Where tuning results and compiled kernels are kept between runs: $FALTUNG_CACHE_DIR if that is
/// set, or else faltung in the XDG cache folder. Empty means nowhere.
FALTUNG_API std::filesystem::path cache_folder();

}  // namespace faltung
