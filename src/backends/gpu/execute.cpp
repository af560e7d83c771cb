#include "backends/gpu/execute.hpp"

#include <algorithm>
#include <array>

#include "backends/gpu/families/norm/config.hpp"
#include "backends/gpu/families/norm/program.hpp"
#include "backends/gpu/runtime/cuda.hpp"
#include "backends/gpu/solvers.hpp"
#include "support/text.hpp"

namespace faltung::gpu {
namespace {

/// A program whose kernels are on the GPU.
class LoadedProgram {
 public:
  LoadedProgram(Gpu& gpu, const Program& program) : gpu_(gpu) {
    for (const Launch& launch : program.launches) {
      if (launch.blocks > kMaxBlocks)
        throw UnsupportedError("the problem is too large for one grid");
      launches_.push_back(
          {gpu.function(launch.source),
           {static_cast<unsigned>(launch.blocks), static_cast<unsigned>(launch.threads),
            static_cast<unsigned>(launch.shared_bytes)},
           launch.waits_itself,
           launch.arguments,
           launch.prefetches});
      if (!launch.mappings.empty()) encode_maps(launch, launches_.back());
    }
  }

  /// `pointers` is each kernel's first parameter.
  void launch(void* pointers, const Context& context) const {
    const Driver& driver = gpu_.driver();
    const Gpu::Scope scope(gpu_);
    for (const LoadedLaunch& launch : launches_) {
      kernels::Overlap overlap = overlap_of(launch, pointers);
      std::array<void*, 3> parameters{pointers, const_cast<std::byte*>(launch.arguments.data()),
                                      &overlap};
      MappedArguments mapped;
      if (!launch.mapped_tensors.empty()) {
        point_maps(launch, *static_cast<kernels::Pointers*>(pointers), mapped);
        parameters[1] = &mapped;
      }
      const auto start =
          gpu_.hardware().dependent_launch ? &Driver::launch_dependent : &Driver::launch_in_order;
      const Driver::Result result =
          (driver.*start)(launch.function, launch.grid, context.stream, parameters.data());
      if (result != Driver::kSuccess) driver.fail_as(Failure::fault, result, "launch a kernel");
    }
  }

 private:
  struct LoadedLaunch {
    Driver::Handle function;
    Driver::Grid grid;
    bool waits_itself;
    std::vector<std::byte> arguments;
    decltype(Launch::prefetches) prefetches;
    std::vector<std::pair<TensorMapping::Tensor, std::size_t>> mapped_tensors;
  };

  static kernels::Overlap overlap_of(const LoadedLaunch& launch, const void* pointers) {
    kernels::Overlap overlap{.waits = !launch.waits_itself};
    for (std::size_t i = 0; i < launch.prefetches.size(); ++i) {
      const auto& [tensor, prefetch] = launch.prefetches[i];
      overlap.inputs[i] = prefetch;
      overlap.inputs[i].first =
          static_cast<const char*>(static_cast<const kernels::Pointers*>(pointers)->*tensor);
    }
    return overlap;
  }

  /// Room for any kernel's parameters.
  using MappedArguments = std::array<HostTensorMap, 4096 / sizeof(HostTensorMap)>;

  void encode_maps(const Launch& launch, LoadedLaunch& loaded) const {
    const Gpu::Scope scope(gpu_);
    for (const TensorMapping& mapping : launch.mappings) {
      const HostTensorMap map = cuda_driver().encode(mapping);
      std::memcpy(&loaded.arguments.at(loaded.mapped_tensors.size() * sizeof(map)), &map,
                  sizeof(map));
      loaded.mapped_tensors.emplace_back(mapping.tensor, mapping.offset);
    }
  }

  /// Threads share a program, so each run changes a copy of its arguments.
  void point_maps(const LoadedLaunch& launch, const kernels::Pointers& pointers,
                  MappedArguments& arguments) const {
    const auto& cuda = static_cast<const Cuda&>(gpu_.driver());
    std::memcpy(arguments.data(), launch.arguments.data(), launch.arguments.size());
    for (std::size_t i = 0; i < launch.mapped_tensors.size(); ++i) {
      const auto [tensor, offset] = launch.mapped_tensors[i];
      cuda.check(cuda.replace_address(&arguments.at(i),
                                      static_cast<std::byte*>(pointers.*tensor) + offset),
                 "describe a tensor");
    }
  }

  const Gpu& gpu_;
  std::vector<LoadedLaunch> launches_;
};

Candidate candidate_for(Gpu& gpu, const Program& program) {
  return {.recipe = program.options,
          .traits = {.tf32 = program.tf32},
          .cost = program.cost,
          .build = [&gpu, program] { return executable(gpu, program); }};
}

}  // namespace

Executable executable(Gpu& gpu, const Program& program) {
  const auto run = [loaded = LoadedProgram(gpu, program), offset = program.partials_offset](
                       const Operands& operands, std::byte* workspace, const Context& context) {
    kernels::Pointers pointers{
        operands.x,        operands.w,        operands.y,       operands.bias,   workspace,
        operands.residual, operands.segments, operands.history, operands.dx,     operands.dw,
        operands.db,       operands.dhistory, operands.moments, operands.affine, operands.primal,
        operands.daffine,  workspace + offset};
    loaded.launch(&pointers, context);
  };
  return {run, program.workspace_size};
}

DecodeFunction decoder(Gpu& gpu, const Program& program) {
  return [loaded = LoadedProgram(gpu, program)](DecodePointers pointers, const Context& context) {
    loaded.launch(&pointers, context);
  };
}

NormCandidate norm_candidate(Gpu& gpu, const Norm& norm) {
  const Program program = norm_program(norm, gpu.hardware());
  NormCandidate candidate{.recipe = concat(gpu.hardware().capability > 0 ? "cuda" : "hip", ".norm[",
                                           program.options, ']'),
                          .workspace_size = program.workspace_size};
  for (const Launch& launch : program.launches) {
    auto& compile = candidate.kernels[launch.source.text];
    if (!gpu.has(launch.source)) compile = [&gpu, source = launch.source] { gpu.function(source); };
  }
  candidate.build = [&gpu, program] {
    return [loaded = LoadedProgram(gpu, program)](const NormOperands& operands,
                                                  std::byte* workspace, const Context& context) {
      kernels::NormPointers pointers{operands, workspace};
      loaded.launch(&pointers, context);
    };
  };
  return candidate;
}

Offer Programs::operator()(const Request& request) const {
  Gpu& gpu = Gpu::at(request.device);
  const Recipe wanted(request.wanted_recipe, request.is_exhaustive);
  // Another size's kernel is ready, and needs only other splits. But its box may not be on offer.
  const bool is_borrowed = request.in_haste && !wanted.is_open();
  ProgramOffer offered =
      on(gpu.hardware(), request.problem, is_borrowed ? wanted.without("splits") : wanted);
  if (is_borrowed && offered.programs.empty()) {
    offered = on(gpu.hardware(), request.problem, wanted.without("splits").without("box"));
  }
  Offer offer = Offer::decline(offered.refusal);
  for (const Program& program : offered.programs) {
    Candidate candidate = candidate_for(gpu, program);
    candidate.compiles =
        !general && std::ranges::any_of(program.launches, [&](const Launch& launch) {
          return !gpu.has(launch.source);
        });
    if (persistent || !launch_options.empty()) {
      candidate.variants = [*this, &gpu, program, problem = request.problem] {
        std::vector<Candidate> variants;
        for (const Program& variant : variants_of(program, gpu.hardware(), problem))
          variants.push_back(candidate_for(gpu, variant));
        return variants;
      };
    }
    offer.candidates.push_back(std::move(candidate));
  }
  return offer;
}

}  // namespace faltung::gpu
