// A Metal program is a list of launches, as plain data.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "backends/metal/kernels/parameters.h"
#include "backends/metal/metal.hpp"

namespace faltung::metal {

struct Launch {
  std::string kernel;
  kernels::Parameters parameters;
  /// The operands that the kernel knows as x, w, y and the bias.
  std::array<Operand, 4> operands{Operand::x, Operand::w, Operand::y, Operand::bias};
};

Executable executable(DType dtype, const std::vector<Launch>& launches,
                      std::size_t workspace_size = 0);

/// The launch of the copy kernel.
Launch copy_launch(const Copy& copy);

}  // namespace faltung::metal
