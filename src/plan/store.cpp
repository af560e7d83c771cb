#include "plan/store.hpp"

#include <algorithm>
#include <cmath>

#include "core/shape.hpp"
#include "core/text.hpp"

namespace faltung {
namespace {

constexpr std::uintmax_t kDiskLimit = 64 << 20;
constexpr std::size_t kMostRelatives = 32;
/// A relative with this many times more or fewer positions says too little about a problem.
constexpr double kFarthestRelative = 4;

std::string family_of(const Setting& setting, const Problem& problem) {
  Problem shared = problem;
  shared.batch = 1;
  for (Axis& axis : shared.axes) axis.in = axis.out = 1;
  std::string orders;
  for (const Operand operand : kOperands) {
    const Channels order = nearest_order(problem, operand);
    orders += concat(static_cast<int>(order), is_dense(problem, operand, order));
    member(shared, operand) = {.alignment = member(problem, operand).alignment};
  }
  return digest(to_string(Tuning{.setting = setting, .problem = shared}) + orders);
}

std::filesystem::path file_of(const std::string& family, const Problem& problem) {
  return std::filesystem::path(family) / concat(digest(to_string(problem)), ".txt");
}

/// The ratio of two relatives' sizes, the larger over the smaller; zero from a problem to itself.
double distance(const Problem& a, const Problem& b) {
  if (a == b) return 0;
  const double ratio = static_cast<double>(view(a, Operand::x).elements()) /
                       static_cast<double>(view(b, Operand::x).elements());
  return std::max(ratio, 1 / ratio);
}

std::optional<Tuning> nearest(const std::vector<Tuning>& relatives, const Problem& problem,
                              Search search) {
  const Tuning* best = nullptr;
  double limit = search == Search::exhaustive ? 0 : kFarthestRelative;
  for (const Tuning& relative : relatives) {
    if (const double d = distance(relative.problem, problem);
        relative.search >= search && d <= limit) {
      best = &relative;
      limit = d;
    }
  }
  return best != nullptr ? std::optional(*best) : std::nullopt;
}

}  // namespace

TuningStore::TuningStore(const std::filesystem::path& folder, std::size_t capacity)
    : disk_(folder.empty() ? folder : folder / "tuning", kDiskLimit), families_(capacity) {}

std::optional<Tuning> TuningStore::find(const Setting& setting, const Problem& problem,
                                        Search search) {
  const std::string family = family_of(setting, problem);
  std::vector<Tuning> relatives = families_.find(family).value_or(std::vector<Tuning>());
  const auto consider = [&](const std::filesystem::path& name) {
    std::optional<Tuning> tuning = read(name);
    if (tuning && family_of(tuning->setting, tuning->problem) == family) {
      relatives.insert(relatives.begin(), *std::move(tuning));  // Of equals, memory's is taken.
    }
  };

  consider(file_of(family, problem));
  if (auto found = nearest(relatives, problem, search)) return found;
  for (const auto& name : disk_.list(family, kMostRelatives)) consider(name);
  return nearest(relatives, problem, search);
}

std::optional<Tuning> TuningStore::on_disk(const Setting& setting, const Problem& problem,
                                           Search search) const {
  std::optional<Tuning> tuning = read(file_of(family_of(setting, problem), problem));
  if (!tuning || tuning->setting != setting || tuning->problem != problem ||
      tuning->search < search) {
    return std::nullopt;
  }
  return tuning;
}

void TuningStore::add(const Tuning& tuning) {
  const std::string family = family_of(tuning.setting, tuning.problem);
  // Two threads here at once may lose one result from memory, which costs at most a second race.
  std::vector<Tuning> relatives = families_.find(family).value_or(std::vector<Tuning>());
  if (relatives.size() == kMostRelatives) relatives.erase(relatives.begin());
  relatives.push_back(tuning);
  families_.assign(family, std::move(relatives));
  disk_.write(file_of(family, tuning.problem), to_string(tuning));
}

std::optional<Tuning> TuningStore::read(const std::filesystem::path& name) const {
  const std::optional<std::string> text = disk_.read(name);
  std::optional<Tuning> tuning = text ? parse_tuning(*text) : std::nullopt;
  // The reference beats no kernel in a race. A result that names it came from an estimate alone.
  if (tuning && tuning->recipe == "cpu.reference" &&
      tuning->setting.solvers.find("cpu.gemm") != std::string::npos) {
    return std::nullopt;
  }
  return tuning;
}

}  // namespace faltung
