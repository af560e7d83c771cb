#pragma once

#include "backends/backend.hpp"

namespace faltung::cpu {

DecodeFunction decoder_for(const Decode& decode, DType dtype);

}  // namespace faltung::cpu
