#include "harness/covering_list.hpp"

#include <algorithm>
#include <cctype>
#include <map>

#include "backends/gpu/execute.hpp"
#include "backends/gpu/families/causal/decode.hpp"
#include "backends/gpu/families/elementwise/copy.hpp"
#include "backends/gpu/families/gap_repair/program.hpp"
#include "backends/gpu/families/norm/program.hpp"
#include "harness/environment.hpp"
#include "harness/norms.hpp"
#include "harness/problems.hpp"
#include "problem/features.hpp"
#include "support/text.hpp"

namespace faltung::testing {
namespace {

constexpr int kDraws = 1500;
/// Longer filters are the same code, and take many seconds to compile.
constexpr int kMostCausalTaps = 17;
constexpr std::array kTensorCoreFamilies{"/gemm_mma/",           "/gemm_wgmma/",  "/gemm_planar/",
                                         "/gemm_col2im/",        "/pointwise/",   "/grouped_",
                                         "/depthwise_toeplitz/", "/causal/bands", "/weight_runs/"};

/// Few random problems are like these.
constexpr std::array<std::pair<const char*, const char*>, 3> kRareProblems{
    {{"cuda.pointwise", "data bf16 c=16 k=16 in=8x8 out=4x4 kernel=1 stride=2"},
     {"cuda.grouped_pixels", "forward f16 g=4 c=8 k=8 in=9x9 out=7x7 kernel=3 x=last y=last"},
     {"cuda.grouped_pixels",
      "backward bf16 g=6 in=5x9x9 out=3x7x7 kernel=3 x=last y=last dx=last dw=first db=first"}}};

using Traits = std::set<std::string>;

/// One for each word or number in the kernel's template arguments, with its place among them.
Traits traits_of(const gpu::KernelSource& source) {
  std::string arguments = source.text.substr(source.text.find('<'));
  std::ranges::replace_if(arguments, [](char c) { return std::isalnum(c) == 0; }, ' ');
  Traits traits;
  for (const std::string_view word : split(arguments, ' ')) {
    if (word.empty()) continue;
    const bool many = std::isdigit(word.front()) != 0 && word != "0" && word != "1";
    traits.insert(concat(source.name, ' ', traits.size(), ' ', many ? "many" : word));
  }
  if (!source.text.starts_with("#define FALTUNG_FUSION")) return traits;
  for (const char* feature : {".residual = true", ".moments = true", ".affine = true",
                              ".primal = true", "Border{1}", "Border{3}"}) {
    if (source.text.find(feature) != std::string::npos) traits.insert(source.name + feature);
  }
  traits.insert(source.name + " fused");
  return traits;
}

std::map<gpu::KernelSource, Traits> draw_kernels(const gpu::Hardware& hardware) {
  std::map<gpu::KernelSource, Traits> kernels;
  const auto add = [&](const gpu::Program& program) {
    for (const gpu::Launch& launch : program.launches) {
      if (!kernels.contains(launch.source)) kernels[launch.source] = traits_of(launch.source);
    }
  };
  const std::vector<Solver> solvers = gpu::own_solvers(Device::Kind::cuda);
  for (const auto& [solver, text] : kRareProblems) {
    std::ranges::for_each(
        programs_of(solver_named(solver), canonical(parse_problem(text)), hardware), add);
  }
  std::mt19937_64 engine(1);
  std::mt19937_64 other_engine(1);
  std::mt19937_64 third_engine(1);
  for (int draw = 0; draw < kDraws; ++draw) {
    const Problem problem = random_problem(engine);
    for (const Solver& solver : solvers) {
      // The bias adapter gives the solver for empty problems a bias alone.
      const bool alone = solver.kind == Solver::Kind::empty && problem.bias != Bias::none;
      const Problem asked = alone ? canonical(bias_alone(problem)) : problem;
      if (is_empty(asked) != (solver.kind == Solver::Kind::empty)) continue;
      const Problem fused = draw % 3 == 0 ? with_epilogue(asked, solver, other_engine) : asked;
      if (!is_for_sequences(solver)) {
        std::ranges::for_each(programs_of(solver, fused, hardware), add);
        const std::array variants{
            with_moments(fused, solver, other_engine), with_prologue(fused, solver, other_engine),
            with_padding_modes(fused, other_engine), with_both_gradients(fused, solver)};
        const std::size_t which = draw % 8;
        if (which < variants.size() && variants.at(which) != fused)
          std::ranges::for_each(programs_of(solver, variants.at(which), hardware), add);
      } else if (draw % 10 == 0) {
        const Problem causal = with_sequences(fused, solver, third_engine);
        if (taps(causal) <= kMostCausalTaps)
          std::ranges::for_each(programs_of(solver, causal, hardware), add);
      }
    }
    add(gpu::norm_program(random_norm(other_engine), hardware));
    if (is_empty(problem)) continue;
    add(gpu::copy_program({problem.dtype, view(problem, Operand::x).sizes, problem.x,
                           dense_layout(problem, Operand::x, Channels::last), problem.accumulate}));
    add(gpu::copy_program({problem.dtype, {1, 1, 1, 1, 2}, {.alignment = 1}, {}}));
    add(gpu::gather_program({problem.dtype, {1, 1, 1, 1, 2}}));
    add(gpu::gap_repair_program({}, problem.dtype));
    add(gpu::decode_program({}, problem.dtype));
  }
  return kernels;
}

/// A kernel's template is a function that starts a line, and takes the pointers and one more
/// argument.
std::set<std::string> kernel_names(bool portable_only) {
  std::set<std::string> names;
  for (const auto& [file, text] : gpu::kernel_files()) {
    const std::string_view name = file;
    if (portable_only && std::ranges::any_of(kTensorCoreFamilies, [&](const char* family) {
          return name.find(family) != std::string_view::npos;
        })) {
      continue;
    }
    for (std::string_view line : split(text, '\n')) {
      const std::size_t end = line.find("(const ");
      if (!line.starts_with("void ") || line.find("Pointers& pointers") == std::string_view::npos ||
          std::ranges::count(line, ',') != 1 || !line.ends_with(") {")) {
        continue;
      }
      names.insert(concat("faltung_", line.substr(0, end).substr(line.find(' ') + 1)));
    }
  }
  return names;
}

}  // namespace

std::vector<gpu::Program> programs_of(const Solver& solver, const Problem& problem,
                                      const gpu::Hardware& hardware, const gpu::Recipe& wanted) {
  for (const FeatureRow& row : kFeatures) {
    if (row.is_in(problem) && std::ranges::count(solver.supports, row.feature) == 0) return {};
  }
  return solver.offer.target<gpu::Programs>()->on(hardware, problem, wanted).programs;
}

std::set<gpu::KernelSource> covering_list(const gpu::Hardware& hardware) {
  // Greedily: each round takes the kernel with the most traits that are still missing.
  std::map<gpu::KernelSource, Traits> kernels = draw_kernels(hardware);
  std::set<gpu::KernelSource> list;
  while (!kernels.empty()) {
    const auto [source, traits] =
        *std::ranges::max_element(kernels, {}, [](const auto& each) { return each.second.size(); });
    list.insert(source);
    for (auto& [other, missing] : kernels) {
      if (other.name != source.name) continue;
      for (const std::string& trait : traits) missing.erase(trait);
    }
    std::erase_if(kernels, [](const auto& each) { return each.second.empty(); });
  }
  return list;
}

std::set<std::string> all_kernel_names() { return kernel_names(false); }

std::set<std::string> portable_kernel_names() { return kernel_names(true); }

}  // namespace faltung::testing
