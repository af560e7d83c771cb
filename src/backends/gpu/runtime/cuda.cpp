#include "backends/gpu/runtime/cuda.hpp"

#include <algorithm>
#include <functional>

namespace faltung::gpu {

Driver::Result Cuda::launch_dependent(Handle function, const Grid& grid, Handle stream,
                                      void** parameters) const {
  const LaunchAttribute attribute{.id = kProgrammaticStreamSerialization, .value = {1}};
  const LaunchConfig config{
      {grid.blocks, 1, 1}, {grid.threads, 1, 1}, grid.shared_bytes, stream, &attribute, 1};
  return launch_configured(&config, function, parameters, nullptr);
}

HostTensorMap Cuda::encode(const TensorMapping& mapping) const {
  const auto& [tensor, element_bytes, sizes, strides, box, steps, swizzled, line_bytes, rounds,
               offset] = mapping;
  const int type = element_bytes == 2 ? kMapOf16Bits : rounds ? kMapOfTf32 : kMapOf32Bits;
  const int line = std::max(static_cast<int>(box[0]) * element_bytes, line_bytes);
  std::array<std::uint32_t, TensorMapping::kRank> spanned{};
  std::ranges::transform(box, steps, spanned.begin(), std::multiplies());
  HostTensorMap map{};
  check(encode_tiled(&map, type, TensorMapping::kRank, nullptr, sizes.data(), &strides[1],
                     spanned.data(), steps.data(),
                     /*interleave=*/0, swizzled ? swizzle_for(line) : 0, kFetchLinesOf128Bytes,
                     /*fill=*/0),
        "describe a tensor");
  return map;
}

int Cuda::version() const {
  int number = 0;
  check_start(driver_version(&number), "read the driver's version");
  return number;
}

Driver::Description Cuda::describe_device(int device) const {
  // Older drivers cannot capture eager launches in a graph.
  constexpr int kFirstWithOverlaps = 12030;
  Description gpu = describe_by(kAttributes, device);
  const int capability =
      10 * attribute(kCapabilityMajor, device) + attribute(kCapabilityMinor, device);
  gpu.hardware.capability = capability;
  gpu.hardware.dependent_launch =
      capability >= 90 && launch_configured != nullptr && version() >= kFirstWithOverlaps;
  return gpu;
}

const char* Cuda::error_text(Result result) const {
  const char* text = nullptr;
  error_string(result, &text);
  return text;
}

bool Cuda::is_refusal(Result result) const {
  return std::ranges::find(kRefusals, result) != kRefusals.end();
}

const Cuda& cuda_driver() {
  static FirstUser first_user;
  first_user.require_this_process();
  static const Cuda* const loaded = new Cuda();
  return *loaded;
}

}  // namespace faltung::gpu
