#include "fixture.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "backends/cpu/reference.hpp"

namespace faltung::testing {

void Nvidia::load(const std::string& library) {
  if (dlopen(library.c_str(), RTLD_NOW) == nullptr) throw std::runtime_error(dlerror());
}

void Nvidia::install(const stub::Machine& machine, const std::vector<int>& nvrtc,
                     const char* driver) {
  static bool installed = false;
  if (std::exchange(installed, true)) throw std::logic_error("run each test in its own process");
  stub::machine() = machine;
  load(driver);
  load(STUB_CUDNN);
  for (const int major : nvrtc) {
    const std::string folder = major == 12 ? NVIDIA_FOLDER "/cuda_nvrtc" : NVIDIA_FOLDER "/cu13";
    load(folder + "/lib/libnvrtc-builtins.so." + (major == 12 ? "12.8" : "13.0"));
    load(folder + "/lib/libnvrtc.so." + std::to_string(major));
  }
}

void Nvidia::TearDown() {
  EXPECT_THAT(stub::machine().breaches, ::testing::IsEmpty());
  EXPECT_THAT(stub::machine().allocations, ::testing::IsEmpty());
}

std::vector<Solver> solvers_like(const std::vector<std::string>& starts) {
  std::vector<Solver> solvers = default_solvers();
  std::erase_if(solvers, [&](const Solver& solver) {
    return solver.kind != Solver::Kind::adapter && std::ranges::none_of(starts, [&](auto& start) {
             return solver.name.starts_with(start);
           });
  });
  return solvers;
}

std::vector<Solver> own_solvers() {
  std::vector<Solver> solvers = solvers_like({"cuda."});
  std::erase_if(solvers, [](const Solver& solver) { return solver.kind == Solver::Kind::vendor; });
  return solvers;
}

std::vector<Solver> with_right_results(std::vector<Solver> solvers) {
  for (Solver& solver : solvers) {
    solver.offer = [offer = solver.offer](const Request& request) {
      Offer made = offer(request);
      for (Candidate& candidate : made.candidates) {
        candidate.build = [build = candidate.build, problem = request.problem] {
          std::optional<Executable> executable = build();
          if (!executable) return executable;
          executable->run = [run = executable->run, problem](const Operands& operands,
                                                             std::byte* workspace,
                                                             const Context& context) {
            run(operands, workspace, context);
            cpu::reference(problem, operands);
          };
          return executable;
        };
      }
      return made;
    };
  }
  return solvers;
}

}  // namespace faltung::testing
