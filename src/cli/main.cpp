#include "cli/cli.hpp"

int main(int argc, char** argv) { return faltung::cli::run({argv + 1, argv + argc}); }
