#include "backends/gpu/gpu.hpp"

#include "backends/gpu/families/depthwise_stencil/tilings.hpp"
#include "backends/gpu/families/grouped_pixels/layer.hpp"
#include "backends/gpu/solvers.hpp"
#include "backends/gpu/vendors/cublaslt/api.hpp"
#include "backends/gpu/vendors/cublaslt/solver.hpp"
#include "backends/gpu/vendors/cudnn/api.hpp"
#include "backends/gpu/vendors/cudnn/solver.hpp"
#include "backends/gpu/vendors/miopen/solver.hpp"

namespace faltung::gpu {

// A row here is all that tests, benchmarks and tuning need.
std::vector<Solver> own_solvers(Device::Kind device) {
  using enum Feature;
  const auto portable = [](Family* family) { return Programs{family, /*portable=*/true}; };
  const auto general = [](Family* family) { return Programs{family, true, /*general=*/true}; };
  const auto persistent = [](Family* family) {
    return Programs{.family = family, .persistent = true};
  };
  const std::vector linear{bias, bias_gradient, accumulate};
  const std::vector stencil{bias, bias_gradient, accumulate, residual, activation, padding_modes};
  const std::vector between_norms{bias,       bias_gradient, accumulate, residual,
                                  activation, padding_modes, moments,    prologue};
  const auto with_backward = [](std::vector<Feature> features) {
    features.push_back(backward);
    return features;
  };
  const std::vector causal{bias, bias_gradient, activation, segments, history, backward};
  std::vector<Solver> list{
      {.name = "depthwise_planes",
       .offer = Programs{.family = offer_depthwise_planes,
                         .portable = true,
                         .launch_options = "box,lanes,splits"},
       .supports = with_backward(stencil)},
      {.name = "depthwise_pixels",
       .offer = Programs{.family = offer_depthwise_pixels,
                         .portable = true,
                         .launch_options = "walk,lanes,splits"},
       .supports = with_backward(between_norms)},
      {.name = "depthwise_bands",
       .offer = Programs{.family = offer_depthwise_toeplitz, .launch_options = "splits"},
       .revision = 2,
       .supports = {bias, bias_gradient, accumulate, activation, padding_modes}},
      {.name = "causal", .offer = portable(offer_causal_runs), .supports = causal},
      {.name = "causal_bands", .offer = Programs{offer_causal_bands}, .supports = causal},
      {.name = "gemm",
       .offer = persistent(offer_gemm_mma),
       .supports = {bias, accumulate, residual, activation, padding_modes}},
      {.name = "wgmma", .offer = persistent(offer_gemm_wgmma), .supports = between_norms},
      {.name = "planar",
       .offer = persistent(offer_gemm_planar),
       .supports = {bias, bias_gradient, accumulate, residual, activation}},
      {.name = "col2im",
       .offer = Programs{offer_gemm_col2im},
       .supports = {bias, accumulate, residual, activation}},
      {.name = "pointwise",
       .offer = persistent(offer_pointwise),
       .supports = {bias, accumulate, residual, activation}},
      {.name = "thin", .offer = portable(offer_thin), .supports = stencil},
      {.name = "grouped_planes",
       .offer = Programs{.family = offer_grouped_planes, .launch_options = "box"},
       .supports = {bias, bias_gradient, accumulate, activation}},
      {.name = "grouped_pixels",
       .offer = Programs{.family = offer_grouped_pixels, .launch_options = "walk,splits"},
       .supports = {bias, bias_gradient, accumulate, activation, backward}},
      {.name = "tiled",
       .offer = portable(offer_gemm_simt),
       .supports = {bias, accumulate, residual, activation}},
      {.name = "direct", .offer = general(offer_direct), .supports = linear},
      {.name = "empty",
       .kind = Solver::Kind::empty,
       .offer = general(offer_elementwise),
       .supports = linear},
  };
  for (Solver& solver : list) {
    solver.name.insert(0, device == Device::Kind::cuda ? "cuda." : "hip.");
    solver.device = device;
    solver.library = [device] { return compiler_version(device); };
  }
  return list;
}

Backend& backend(Device device) { return Gpu::at(device); }

bool has_one_kernel_for(const Problem& backward) {
  return stencil::refusal(backward).empty() || grouped_pixels::refusal(backward).empty();
}

int device_count(Device::Kind kind) { return driver_for(kind).device_count(); }

std::vector<Solver> solvers() {
  std::vector<Solver> list = own_solvers(Device::Kind::cuda);
  list.push_back({.name = "cuda.cublaslt",
                  .kind = Solver::Kind::vendor,
                  .device = Device::Kind::cuda,
                  .offer = cublaslt::offer,
                  .library = cublaslt::version,
                  .supports = {Feature::accumulate}});
  list.push_back({.name = "cuda.cudnn",
                  .kind = Solver::Kind::vendor,
                  .device = Device::Kind::cuda,
                  .offer = cudnn::offer,
                  .library = cudnn::version,
                  .supports = {Feature::accumulate}});
  if (!amd_is_wanted()) return list;

  std::ranges::move(own_solvers(Device::Kind::hip), std::back_inserter(list));
  list.push_back({.name = "hip.miopen",
                  .kind = Solver::Kind::vendor,
                  .device = Device::Kind::hip,
                  .offer = miopen::offer,
                  .library = miopen::version});
  return list;
}

}  // namespace faltung::gpu
