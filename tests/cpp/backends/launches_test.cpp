// What is added to every family's programs: their variants and their prefetches.
#include <gmock/gmock.h>

#include "backends/gpu/solvers.hpp"
#include "harness/chosen_programs.hpp"
#include "harness/covering_list.hpp"
#include "harness/environment.hpp"
#include "harness/problems.hpp"

namespace faltung::testing {
namespace {

using gpu::Program;

constexpr gpu::Hardware kHopper{.dependent_launch = true};
constexpr gpu::Hardware kSmallHopper{.multiprocessors = 2, .dependent_launch = true};

TEST(Variants, ShareTheirKernelsAndAreRebuiltFromTheirRecipes) {
  const std::string planes = " bf16 n=128 g=96 in=56x56 out=56x56 kernel=5 pad=2";
  const std::string dense = " bf16 n=128 c=64 k=256 in=56x56 out=56x56 kernel=1";
  const std::string last = " x=last y=last w=last";
  for (const auto& [name, text] : std::initializer_list<std::pair<const char*, std::string>>{
           {"cuda.depthwise_planes", "data" + planes},
           {"cuda.depthwise_pixels", concat("weight", planes, last)},
           {"cuda.depthwise_bands", "forward" + planes},
           {"cuda.grouped_planes",
            "forward f16 n=128 g=32 c=8 k=8 in=28x28 out=28x28 kernel=3 pad=1"},
           {"cuda.grouped_pixels",
            concat("weight f16 n=128 g=32 c=8 k=8 in=28x28 out=28x28 kernel=3 pad=1", last)},
           {"cuda.gemm", "forward" + dense},
           {"cuda.wgmma", concat("data", dense, last)},
           {"cuda.planar", "forward" + dense},
           {"cuda.pointwise", "forward" + dense}}) {
    SCOPED_TRACE(name);
    const Problem problem = canonical(parse_problem(text));
    const gpu::Programs solver = *solver_named(name).offer.target<gpu::Programs>();
    const Program favourite = solver.on(kHopper, problem).programs.at(0);
    const std::vector<Program> variants = solver.variants_of(favourite, kHopper, problem);
    EXPECT_FALSE(variants.empty());
    for (const Program& variant : variants) {
      EXPECT_NE(variant.options, favourite.options);
      EXPECT_TRUE(std::ranges::equal(variant.launches, favourite.launches, {}, &gpu::Launch::source,
                                     &gpu::Launch::source));
      const Program again =
          solver.on(kHopper, problem, gpu::Recipe(variant.options)).programs.at(0);
      EXPECT_EQ(again.options, variant.options);
      EXPECT_TRUE(std::ranges::equal(again.launches, variant.launches, {}, &gpu::Launch::blocks,
                                     &gpu::Launch::blocks));
    }
  }
}

/// Each persistent solver's favourite for six multiprocessors, as a GPU with two runs it.
std::vector<Program> oversubscribed(const Problem& problem) {
  std::vector<Program> programs;
  for (const char* name : {"cuda.gemm", "cuda.wgmma", "cuda.planar", "cuda.pointwise"}) {
    const Solver solver = solver_named(name);
    const std::vector<Program> wide = programs_of(solver, problem, {.multiprocessors = 6});
    if (wide.empty()) continue;
    const gpu::Recipe recipe(wide.front().options + ",oversubscribed=3");
    programs.push_back(programs_of(solver, problem, kSmallHopper, recipe).at(0));
    EXPECT_GT(programs.back().launches.front().blocks, 2) << name;
  }
  return programs;
}

TEST(Variants, OversubscribedOnesConformOnAGpu) {
  std::vector<Problem> problems;
  for (const char* text :
       {"forward bf16 n=9 c=64 k=96 in=24x32 out=24x32 kernel=1 bias=y",
        "data f16 n=7 c=32 k=64 in=30x40 out=15x20 kernel=3 stride=2 pad=1 x=last y=last w=last"}) {
    problems.push_back(canonical(parse_problem(text)));
    EXPECT_GE(oversubscribed(problems.back()).size(), 2);
  }
  check_chosen_programs(problems, oversubscribed, 90, 90);
}

void expect_within_its_tensors(const Program& program, const Problem& problem, int& seen) {
  using gpu::kernels::Pointers;
  const auto& prefetches = program.launches.front().prefetches;
  EXPECT_LE(prefetches.size(), gpu::kernels::Overlap::kInputs);
  for (const auto& [tensor, prefetch] : prefetches) {
    const Operand operand = tensor == &Pointers::x   ? Operand::x
                            : tensor == &Pointers::y ? Operand::y
                                                     : Operand::w;
    const int per_run = prefetch.pieces_per_run.value;
    const int64_t end = (prefetch.pieces / per_run - 1) * prefetch.run_stride +
                        int64_t{per_run} * prefetch.piece_bytes;
    EXPECT_FALSE(is_written(problem, operand));
    EXPECT_EQ(view(problem, operand).min_offset(), 0);
    EXPECT_LE(end, (view(problem, operand).max_offset() + 1) * size_of(problem.dtype));
    EXPECT_EQ(
        (member(problem, operand).alignment | prefetch.run_stride | prefetch.piece_bytes) % 16, 0);
    ++seen;
  }
}

TEST(Prefetches, AreAlignedAndStayWithinTheInputs) {
  std::mt19937_64 engine(6);
  int seen = 0;
  for (int draw = 0; draw < 200; ++draw) {
    const Problem problem = random_problem(engine);
    if (is_empty(problem)) continue;
    SCOPED_TRACE(to_string(problem));
    for (const char* name : {"cuda.direct", "cuda.tiled"}) {
      for (const Program& program : programs_of(solver_named(name), problem, kHopper))
        expect_within_its_tensors(program, problem, seen);
    }
  }
  EXPECT_GT(seen, 100);
}

}  // namespace
}  // namespace faltung::testing
