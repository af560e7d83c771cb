#include "harness/backward.hpp"

#include <gtest/gtest.h>

#include <deque>
#include <thread>

#include "api/call.hpp"
#include "harness/array.hpp"
#include "harness/guarded.hpp"

namespace faltung::testing {
namespace {

/// The first candidate of each solver, with a pause in each run of one pass, and no adapters.
std::vector<Solver> slow_in(Pass pass) {
  std::vector<Solver> solvers = default_solvers();
  std::erase_if(solvers, [](const Solver& each) { return each.kind == Solver::Kind::adapter; });
  for (Solver& solver : solvers) {
    solver.offer = [pass, offer = solver.offer](const Request& request) {
      Offer offered = offer(request);
      offered.candidates.resize(std::min<std::size_t>(offered.candidates.size(), 1));
      if (offered.candidates.empty() || request.problem.pass != pass) return offered;
      offered.candidates.front().variants = nullptr;
      offered.candidates.front().build = [build = offered.candidates.front().build] {
        Executable executable = build().value();
        executable.run = [run = executable.run](auto&&... arguments) {
          std::this_thread::sleep_for(std::chrono::milliseconds(100));
          run(arguments...);
        };
        return executable;
      };
      return offered;
    };
  }
  return solvers;
}

}  // namespace

void check_backward_call(Device device) {
  std::mt19937 engine(1);
  const Dims sizes{2, 3, 6, 5};
  const std::vector<std::pair<std::string, Array>> arrays{
      {"x", Array::drawn(sizes, engine)},  {"w", Array::drawn({3, 1, 3, 3}, engine)},
      {"dy", Array::drawn(sizes, engine)}, {"affine", Array::drawn({2, 3}, engine)},
      {"dx", Array::filled(sizes)},        {"dw", Array::filled({3, 1, 3, 3})},
      {"db", Array::filled({3})},          {"daffine", Array::filled({2, 3})}};
  constexpr std::size_t kInputs = 4;
  NamedTensors tensors;
  for (const auto& [name, array] : arrays) {
    Tensor& tensor = tensors.emplace_back(name, array).second;
    if (tensor.sizes == sizes) tensor.strides = {90, 1, 15, 3};
  }
  const ConvOptions options{.padding = 1, .groups = 3, .prologue = {Activation::Kind::relu}};
  const auto run = [&](const Execution& execution) {
    const Call call(Operation::backward, tensors, options, execution);
    call.run(call.addresses_of(tensors), {});
    return call.plans().front()->problem().pass;
  };
  run({.policy = {.search = Search::estimate, .solvers = "cpu.reference"}});

  for (const Pass slow : {Pass::data, Pass::backward}) {
    std::deque<Guarded> memory;
    for (std::size_t i = 0; i < arrays.size(); ++i) {
      const std::vector<double>& values = arrays[i].second.values;
      const View flat{{1, 1, 1, 1, std::ssize(values)}, {0, 0, 0, 0, 1}};
      memory.emplace_back(flat, DType::f64, Layout::kFullAlignment, device)
          .write(i < kInputs ? values : std::vector<double>());
      tensors[i].second.data = memory.back().data();
      tensors[i].second.device = device;
    }
    Planner planner(slow_in(slow));
    EXPECT_EQ(run({.policy = {.solvers = "*.depthwise_pixels"}, .planner = &planner}),
              slow == Pass::data ? Pass::backward : Pass::data);
    for (std::size_t i = 0; i < arrays.size(); ++i)
      EXPECT_EQ(memory[i].read(), arrays[i].second.values) << arrays[i].first;
  }
}

}  // namespace faltung::testing
