#include "harness/backward.hpp"

#include <gtest/gtest.h>

#include <deque>
#include <thread>

#include "api/call.hpp"
#include "harness/array.hpp"
#include "harness/guarded.hpp"

namespace faltung::testing {
namespace {

/// The first candidate of each solver, with a pause in each run of one pass.
std::vector<Solver> slow_in(Pass pass) {
  std::vector<Solver> solvers = default_solvers();
  for (Solver& solver : solvers) {
    solver.offer = [pass, offer = solver.offer](const Request& request) {
      Offer offered = offer(request);
      offered.candidates.resize(std::min<std::size_t>(offered.candidates.size(), 1));
      if (offered.candidates.empty() || request.problem.pass != pass) return offered;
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
  const Array x = Array::drawn(sizes, engine);
  const Array w = Array::drawn({3, 1, 3, 3}, engine);
  const Array dy = Array::drawn(sizes, engine);
  const Array dx = Array::filled(sizes);
  const Array dw = Array::filled(w.sizes);
  const Array db = Array::filled({3});
  const ConvOptions options{.padding = 1, .groups = 3};
  conv_backward({.x = x, .w = w, .dy = dy, .dx = dx, .dw = dw, .db = db}, options,
                {.policy = {.search = Search::estimate, .solvers = "cpu.reference"}});
  const std::vector<std::pair<std::string, const Array*>> arrays{
      {"x", &x}, {"w", &w}, {"dy", &dy}, {"dx", &dx}, {"dw", &dw}, {"db", &db}};

  for (const Pass slow : {Pass::data, Pass::backward}) {
    std::deque<Guarded> memory;
    NamedTensors tensors;
    for (const auto& [name, array] : arrays) {
      const View flat{{1, 1, 1, 1, std::ssize(array->values)}, {0, 0, 0, 0, 1}};
      const bool is_input = array == &x || array == &w || array == &dy;
      memory.emplace_back(flat, DType::f64, Layout::kFullAlignment, device)
          .write(is_input ? array->values : std::vector<double>());
      Tensor& tensor = tensors.emplace_back(name, *array).second;
      tensor.data = memory.back().data();
      tensor.device = device;
    }
    Planner planner(slow_in(slow));
    const Call call(Operation::backward, tensors, options,
                    {.policy = {.solvers = "*.depthwise_planes"}, .planner = &planner});
    EXPECT_EQ(call.plans().front()->problem().pass,
              slow == Pass::data ? Pass::backward : Pass::data);
    call.run(call.addresses_of(tensors), {});
    for (std::size_t i = 0; i < arrays.size(); ++i)
      EXPECT_EQ(memory[i].read(), arrays[i].second->values) << arrays[i].first;
  }
}

}  // namespace faltung::testing
