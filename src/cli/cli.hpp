// The `faltung` command. The program and the Python package both enter here.
#pragma once

#include <string>
#include <vector>

namespace faltung::cli {

/// Takes the arguments after the program's name, and returns the exit status.
int run(const std::vector<std::string>& arguments);

}  // namespace faltung::cli
