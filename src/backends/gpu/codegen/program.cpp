#include "backends/gpu/codegen/program.hpp"

#include "support/text.hpp"

namespace faltung::gpu {

KernelSource instantiate(const Instantiation& instantiation) {
  const auto& [file, function, arguments, dtype, config, resident_threads, pointers] =
      instantiation;
  const std::string name = concat("faltung_", function);
  return {name, concat("#include \"backends/gpu/", file, "\"\n",          //
                       "#include \"backends/gpu/device/overlap.cuh\"\n",  //
                       "using namespace faltung::gpu::kernels;\n",        //
                       "extern \"C\" __global__ void __launch_bounds__(", resident_threads, ", 1) ",
                       name, "(const ", pointers, " pointers, const ", arguments,
                       " arguments, const Overlap overlap) {\n",  //
                       "  follow_previous_kernel(overlap);\n  ",  //
                       function, '<', to_string(dtype), config.empty() ? "" : ", ", config,
                       ">(pointers, arguments);\n}\n")};
}

kernels::TensorRef tensor_ref(const Problem& problem, Operand operand) {
  const View shape = view(problem, operand);
  const auto& strides = shape.strides;
  return {{strides[0], strides[1], {strides[2], strides[3], strides[4]}},
          {static_cast<int>(shape.sizes[2]), static_cast<int>(shape.sizes[3]),
           static_cast<int>(shape.sizes[4])}};
}

kernels::Strides device_strides(const Layout& layout) {
  const auto& [depth, height, width] = layout.spatial;
  return {layout.outer, layout.channel, {depth, height, width}};
}

kernels::DeviceProblem device_problem(const Problem& problem) {
  kernels::DeviceProblem result{
      .batch = problem.batch,
      .groups = problem.groups,
      .in_channels = problem.in_channels,
      .out_channels = problem.out_channels,
      .x = device_strides(problem.x),
      .w = device_strides(problem.w),
      .y = device_strides(problem.y),
      .epilogue = {.bias_stride = problem.bias_stride,
                   .bias = problem.bias != Bias::none,
                   .accumulate = problem.accumulate,
                   .writes_x = problem.pass == Pass::data,
                   .slope = problem.activation.slope},
      .prologue = {
          .slice_pitch = problem.affine == Per::sample ? problem.groups * problem.in_channels : 0,
          .shifts = view(problem, Operand::affine).sizes[1],
          .slope = problem.prologue.slope}};
  for (int i = 0; i < 3; ++i) {
    const auto& [in, out, kernel, stride, dilation, pad, mode] = problem.axes.at(i);
    result.axes[i] = {in, out, kernel, stride, dilation, pad, static_cast<kernels::Border>(mode)};
  }
  return result;
}

}  // namespace faltung::gpu
