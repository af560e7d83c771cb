// What every command returns: rows, which are printed for people or as JSON.
#pragma once

#include <iosfwd>
#include <string>
#include <variant>
#include <vector>

namespace faltung::cli {

using Cell = std::variant<std::monostate, std::string, double>;

struct Table {
  std::vector<std::string> columns;
  std::vector<std::vector<Cell>> rows;
  std::string failure;  ///< Why the command should end with a failing status, if it should.
};

void print_text(const Table& table, std::ostream& out);
/// An array with an object for each row. An empty cell is null.
void print_json(const Table& table, std::ostream& out);

}  // namespace faltung::cli
