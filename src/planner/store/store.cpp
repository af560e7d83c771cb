#include "planner/store/store.hpp"

#include <algorithm>
#include <set>

#include "problem/shape.hpp"
#include "support/text.hpp"

namespace faltung {
namespace {

constexpr std::uintmax_t kDiskLimit = 64 << 20;
constexpr std::size_t kMaxSimilar = 32;
constexpr std::size_t kMaxClasses = 4096;
/// A result for this many times more or fewer positions says too little about a problem.
constexpr double kMaxSizeRatio = 4;

std::string shape_class_of(const TuningKey& tuning_key, const Problem& problem) {
  Problem shared = problem;
  shared.batch = 1;
  shared.segments = std::min<int64_t>(problem.segments, 1);
  for (Axis& axis : shared.axes) axis.in = axis.out = 1;
  std::string orders;
  for (const Operand operand : kSpatialOperands) {
    if (lacks(problem, operand)) continue;
    const Channels order = nearest_order(problem, operand);
    orders += concat(static_cast<int>(order), is_dense(problem, operand, order));
    set_layout(shared, operand, {.alignment = layout_of(problem, operand).alignment});
  }
  return digest(to_string(TuningRecord{.tuning_key = tuning_key, .problem = shared}) + orders);
}

std::filesystem::path file_of(const std::string& shape_class, const Problem& problem) {
  return std::filesystem::path(shape_class) / concat(digest(to_string(problem)), ".txt");
}

/// The ratio of two problems' sizes, the larger over the smaller; zero from a problem to itself.
double distance(const Problem& a, const Problem& b) {
  if (a == b) return 0;
  const double ratio = static_cast<double>(view(a, Operand::x).elements()) /
                       static_cast<double>(view(b, Operand::x).elements());
  return std::max(ratio, 1 / ratio);
}

std::optional<TuningRecord> nearest(const std::vector<TuningRecord>& similar,
                                    const Problem& problem, const Policy& policy) {
  const Search search = policy.search;
  const TuningRecord* best = nullptr;
  double limit = policy.borrow && search != Search::exhaustive ? kMaxSizeRatio : 0;
  for (const TuningRecord& other : similar) {
    if (const double d = distance(other.problem, problem); other.search >= search && d <= limit) {
      best = &other;
      limit = d;
    }
  }
  return best != nullptr ? std::optional(*best) : std::nullopt;
}

}  // namespace

TuningStore::TuningStore(const std::filesystem::path& folder, std::size_t capacity)
    : disk_(folder.empty() ? folder : folder / "tuning", kDiskLimit),
      by_shape_class_(capacity),
      lists_by_device_(capacity) {}

std::optional<TuningRecord> TuningStore::find(const TuningKey& tuning_key, const Problem& problem,
                                              const Policy& policy) {
  const std::string shape_class = shape_class_of(tuning_key, problem);
  std::vector<TuningRecord> similar =
      by_shape_class_.find(shape_class).value_or(std::vector<TuningRecord>());
  const auto consider = [&](const std::filesystem::path& name) {
    std::optional<TuningRecord> record = read(name);
    if (record && shape_class_of(record->tuning_key, record->problem) == shape_class) {
      /// At equal distances, the one in memory is taken.
      similar.insert(similar.begin(), *std::move(record));
    }
  };

  consider(file_of(shape_class, problem));
  if (auto found = nearest(similar, problem, policy)) return found;
  for (const auto& name : disk_.list(shape_class, kMaxSimilar)) consider(name);
  return nearest(similar, problem, policy);
}

std::optional<TuningRecord> TuningStore::on_disk(const TuningKey& tuning_key,
                                                 const Problem& problem, Search search) const {
  std::optional<TuningRecord> record = read(file_of(shape_class_of(tuning_key, problem), problem));
  if (!record || record->tuning_key != tuning_key || record->problem != problem ||
      record->search < search) {
    return std::nullopt;
  }
  return record;
}

std::vector<std::string> TuningStore::solver_lists(const std::string& device) {
  if (auto known = lists_by_device_.find(device)) return *std::move(known);
  std::set<std::string> lists;
  // All results of a shape class have the same list.
  for (const auto& shape_class : disk_.list({}, kMaxClasses)) {
    for (const auto& name : disk_.list(shape_class, 1)) {
      const std::optional<TuningRecord> record = read(name);
      if (record && record->tuning_key.device == device) lists.insert(record->tuning_key.solvers);
    }
  }
  return lists_by_device_.insert(device, {lists.begin(), lists.end()});
}

void TuningStore::remember(const TuningRecord& record) {
  const std::string shape_class = shape_class_of(record.tuning_key, record.problem);
  // Two threads here at once may lose one result from memory, which at most costs tuning it again.
  std::vector<TuningRecord> similar =
      by_shape_class_.find(shape_class).value_or(std::vector<TuningRecord>());
  if (similar.size() == kMaxSimilar) similar.erase(similar.begin());
  similar.push_back(record);
  by_shape_class_.assign(shape_class, std::move(similar));
}

void TuningStore::add(const TuningRecord& record) {
  remember(record);
  disk_.write(file_of(shape_class_of(record.tuning_key, record.problem), record.problem),
              to_string(record));
}

void TuningStore::clear() {
  by_shape_class_.clear();
  lists_by_device_.clear();
}

std::optional<TuningRecord> TuningStore::read(const std::filesystem::path& name) const {
  const std::optional<std::string> text = disk_.read(name);
  std::optional<TuningRecord> record = text ? parse_record(*text) : std::nullopt;
  // The reference is never the fastest. A result that names it came from an estimate alone.
  if (record && record->recipe == "cpu.reference" &&
      record->tuning_key.solvers.find("cpu.gemm") != std::string::npos) {
    return std::nullopt;
  }
  return record;
}

}  // namespace faltung
