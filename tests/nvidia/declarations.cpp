// faltung declares what it uses of NVIDIA's libraries, so that building it needs no toolkit. This
// file compiles only if those declarations agree with NVIDIA's headers.
#include <cublasLt.h>
#include <cuda.h>
#include <cudnn_graph.h>
#include <nvrtc.h>

#include <type_traits>

#include "backends/gpu/runtime/compiler.hpp"
#include "backends/gpu/runtime/cuda.hpp"
#include "backends/gpu/vendors/cublaslt/api.hpp"
#include "backends/gpu/vendors/cudnn/api.hpp"

namespace faltung::gpu {
namespace {

template <class Ours, class Theirs>
constexpr bool same(Ours ours, Theirs theirs) {
  return sizeof(Ours) == sizeof(Theirs) && static_cast<int>(ours) == static_cast<int>(theirs);
}

/// Whether a call passes the two types alike. A `void*` stands for any address or handle.
template <class Ours, class Theirs>
constexpr bool passes_as() {
  if constexpr (std::is_void_v<Ours> || std::is_void_v<Theirs>) {
    return std::is_void_v<Ours> && std::is_void_v<Theirs>;
  } else if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    using Target = std::remove_pointer_t<Ours>;
    if constexpr (std::is_void_v<Target>) {
      return true;
    } else {
      return passes_as<Target, std::remove_pointer_t<Theirs>>();
    }
  } else {
    // NOLINTNEXTLINE(bugprone-sizeof-expression): handles are pointers.
    return sizeof(Ours) == sizeof(Theirs) && alignof(Ours) == alignof(Theirs) &&
           std::is_floating_point_v<Ours> == std::is_floating_point_v<Theirs> &&
           std::is_class_v<Ours> == std::is_class_v<Theirs>;
  }
}

template <class Api, class OurResult, class... Ours, class TheirResult, class... Theirs>
constexpr bool calls(OurResult (*Api::* /*member*/)(Ours...),
                     TheirResult (* /*function*/)(Theirs...)) {
  return passes_as<OurResult, TheirResult>() && (passes_as<Ours, Theirs>() && ...);
}

#define SAME_OFFSET(Ours, ours, Theirs, theirs) (offsetof(Ours, ours) == offsetof(Theirs, theirs))
#define SAME_FIELD(Ours, ours, Theirs, theirs) \
  (SAME_OFFSET(Ours, ours, Theirs, theirs) && sizeof(Ours::ours) == sizeof(Theirs::theirs))

// The driver.
static_assert(calls(&Driver::init, cuInit));
static_assert(calls(&Driver::count_devices, cuDeviceGetCount));
static_assert(calls(&Driver::find_device, cuDeviceGet));
static_assert(calls(&Driver::device_name, cuDeviceGetName));
static_assert(calls(&Driver::device_attribute, cuDeviceGetAttribute));
static_assert(calls(&Driver::load_module, cuModuleLoadData));
static_assert(calls(&Driver::module_function, cuModuleGetFunction));
static_assert(calls(&Driver::launch, cuLaunchKernel));
static_assert(calls(&Driver::allocate_in_order, cuMemAllocAsync));
static_assert(calls(&Driver::free_in_order, cuMemFreeAsync));
static_assert(calls(&Driver::allocate_now, cuMemAlloc_v2));
static_assert(calls(&Driver::free_now, cuMemFree_v2));
static_assert(calls(&Driver::synchronize, cuStreamSynchronize));
static_assert(calls(&Driver::create_stream, cuStreamCreate));
static_assert(calls(&Driver::destroy_stream, cuStreamDestroy_v2));
static_assert(calls(&Driver::exchange_capture_mode, cuThreadExchangeStreamCaptureMode));
static_assert(Driver::kNonBlockingStream == CU_STREAM_NON_BLOCKING);
static_assert(Driver::kRelaxedCapture == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(calls(&Driver::capture_status, cuStreamIsCapturing));
static_assert(calls(&Driver::create_event, cuEventCreate));
static_assert(calls(&Driver::destroy_event, cuEventDestroy_v2));
static_assert(calls(&Driver::record_event, cuEventRecord));
static_assert(calls(&Driver::await_event, cuEventSynchronize));
static_assert(calls(&Driver::milliseconds, cuEventElapsedTime));
static_assert(calls(&Cuda::driver_version, cuDriverGetVersion));
static_assert(calls(&Cuda::error_string, cuGetErrorString));
static_assert(calls(&Cuda::primary_context, cuDevicePrimaryCtxRetain));
static_assert(calls(&Cuda::current_context, cuCtxGetCurrent));
static_assert(calls(&Cuda::set_context, cuCtxSetCurrent));
static_assert(calls(&Cuda::set_function_attribute, cuFuncSetAttribute));
static_assert(calls(&Cuda::copy_async, cuMemcpyAsync));
static_assert(calls(&Cuda::launch_configured, cuLaunchKernelEx));
static_assert(calls(&Cuda::encode_tiled, cuTensorMapEncodeTiled));
static_assert(calls(&Cuda::replace_address, cuTensorMapReplaceAddress));

static_assert(passes_as<HostTensorMap, CUtensorMap>());
static_assert(same(Cuda::kMapOf16Bits, CU_TENSOR_MAP_DATA_TYPE_UINT16));
static_assert(same(Cuda::kMapOf32Bits, CU_TENSOR_MAP_DATA_TYPE_UINT32));
static_assert(same(Cuda::kMapOfTf32, CU_TENSOR_MAP_DATA_TYPE_TFLOAT32));
static_assert(same(Cuda::kFetchLinesOf128Bytes, CU_TENSOR_MAP_L2_PROMOTION_L2_128B));
static_assert(same(Cuda::swizzle_for(32), CU_TENSOR_MAP_SWIZZLE_32B));
static_assert(same(Cuda::swizzle_for(64), CU_TENSOR_MAP_SWIZZLE_64B));
static_assert(same(Cuda::swizzle_for(128), CU_TENSOR_MAP_SWIZZLE_128B));

static_assert(same(Cuda::kSuccess, CUDA_SUCCESS));
static_assert(same(Cuda::kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY));
static_assert(same(Cuda::kRefusals[0], CUDA_ERROR_NO_BINARY_FOR_GPU));
static_assert(same(Cuda::kRefusals[1], CUDA_ERROR_JIT_COMPILER_NOT_FOUND));
static_assert(same(Cuda::kRefusals[2], CUDA_ERROR_UNSUPPORTED_PTX_VERSION));
static_assert(same(Cuda::kRefusals[3], CUDA_ERROR_JIT_COMPILATION_DISABLED));
static_assert(same(Cuda::kRefusals[4], CUDA_ERROR_NOT_SUPPORTED));
static_assert(same(Cuda::kAttributes.multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT));
static_assert(same(Cuda::kAttributes.shared_bytes_per_block,
                   CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN));
static_assert(same(Cuda::kAttributes.clock_kilohertz, CU_DEVICE_ATTRIBUTE_CLOCK_RATE));
static_assert(same(Cuda::kAttributes.memory_clock_kilohertz,
                   CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE));
static_assert(same(Cuda::kAttributes.memory_bus_bits, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH));
static_assert(same(Cuda::kAttributes.memory_pools, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED));
static_assert(same(Cuda::kCapabilityMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR));
static_assert(same(Cuda::kCapabilityMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
static_assert(same(Cuda::kMaxDynamicSharedBytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES));
static_assert(same(Cuda::kProgrammaticStreamSerialization,
                   CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION));

static_assert(passes_as<Cuda::LaunchAttribute, CUlaunchAttribute>());
static_assert(SAME_FIELD(Cuda::LaunchAttribute, id, CUlaunchAttribute, id));
static_assert(SAME_FIELD(Cuda::LaunchAttribute, value, CUlaunchAttribute, value));
static_assert(passes_as<Cuda::LaunchConfig, CUlaunchConfig>());
static_assert(SAME_FIELD(Cuda::LaunchConfig, shared_bytes, CUlaunchConfig, sharedMemBytes));
static_assert(SAME_OFFSET(Cuda::LaunchConfig, stream, CUlaunchConfig, hStream));
static_assert(SAME_FIELD(Cuda::LaunchConfig, attribute_count, CUlaunchConfig, numAttrs));
static_assert(SAME_OFFSET(Cuda::LaunchConfig, grid, CUlaunchConfig, gridDimX));
static_assert(SAME_OFFSET(Cuda::LaunchConfig, block, CUlaunchConfig, blockDimX));
static_assert(SAME_OFFSET(Cuda::LaunchConfig, attributes, CUlaunchConfig, attrs));

// NVRTC.
static_assert(calls(&Compiler::Api::create, nvrtcCreateProgram));
static_assert(calls(&Compiler::Api::destroy, nvrtcDestroyProgram));
static_assert(calls(&Compiler::Api::compile, nvrtcCompileProgram));
static_assert(calls(&Compiler::Api::log_size, nvrtcGetProgramLogSize));
static_assert(calls(&Compiler::Api::log, nvrtcGetProgramLog));
static_assert(calls(&Compiler::Api::code_size, nvrtcGetCUBINSize));
static_assert(calls(&Compiler::Api::code, nvrtcGetCUBIN));
static_assert(calls(&Compiler::Api::version, nvrtcVersion));
static_assert(calls(&Compiler::Api::error_string, nvrtcGetErrorString));
static_assert(calls(&Compiler::Api::ptx_size, nvrtcGetPTXSize));
static_assert(calls(&Compiler::Api::ptx, nvrtcGetPTX));
static_assert(calls(&Compiler::Api::capability_count, nvrtcGetNumSupportedArchs));
static_assert(calls(&Compiler::Api::capabilities, nvrtcGetSupportedArchs));

}  // namespace

namespace cudnn {

static_assert(calls(&Api::version, cudnnGetVersion));
static_assert(calls(&Api::create_handle, cudnnCreate));
static_assert(calls(&Api::set_stream, cudnnSetStream));
static_assert(calls(&Api::error_string, cudnnGetErrorString));
static_assert(calls(&Api::last_error, cudnnGetLastErrorString));
static_assert(calls(&Api::create, cudnnBackendCreateDescriptor));
static_assert(calls(&Api::destroy, cudnnBackendDestroyDescriptor));
static_assert(calls(&Api::finalize, cudnnBackendFinalize));
static_assert(calls(&Api::set, cudnnBackendSetAttribute));
static_assert(calls(&Api::get, cudnnBackendGetAttribute));
static_assert(calls(&Api::execute, cudnnBackendExecute));

static_assert(same(Kind::convolution, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR));
static_assert(same(Kind::engine, CUDNN_BACKEND_ENGINE_DESCRIPTOR));
static_assert(same(Kind::engine_config, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR));
static_assert(same(Kind::heuristics, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR));
static_assert(same(Kind::execution_plan, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR));
static_assert(same(Kind::knob_choice, CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR));
static_assert(same(Kind::forward, CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR));
static_assert(same(Kind::backward_filter,
                   CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR));
static_assert(same(Kind::backward_data,
                   CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR));
static_assert(same(Kind::graph, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR));
static_assert(same(Kind::variant_pack, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR));
static_assert(same(Kind::tensor, CUDNN_BACKEND_TENSOR_DESCRIPTOR));

static_assert(same(Attribute::convolution_compute_type, CUDNN_ATTR_CONVOLUTION_COMP_TYPE));
static_assert(same(Attribute::convolution_mode, CUDNN_ATTR_CONVOLUTION_CONV_MODE));
static_assert(same(Attribute::convolution_dilations, CUDNN_ATTR_CONVOLUTION_DILATIONS));
static_assert(same(Attribute::convolution_strides, CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES));
static_assert(same(Attribute::convolution_post_paddings, CUDNN_ATTR_CONVOLUTION_POST_PADDINGS));
static_assert(same(Attribute::convolution_pre_paddings, CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS));
static_assert(same(Attribute::convolution_rank, CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS));
static_assert(same(Attribute::heuristics_mode, CUDNN_ATTR_ENGINEHEUR_MODE));
static_assert(same(Attribute::heuristics_graph, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH));
static_assert(same(Attribute::heuristics_results, CUDNN_ATTR_ENGINEHEUR_RESULTS));
static_assert(same(Attribute::config_engine, CUDNN_ATTR_ENGINECFG_ENGINE));
static_assert(same(Attribute::config_knob_choices, CUDNN_ATTR_ENGINECFG_KNOB_CHOICES));
static_assert(same(Attribute::plan_handle, CUDNN_ATTR_EXECUTION_PLAN_HANDLE));
static_assert(same(Attribute::plan_config, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG));
static_assert(same(Attribute::plan_workspace_size, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE));
static_assert(same(Attribute::knob_type, CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE));
static_assert(same(Attribute::knob_value, CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE));
static_assert(same(Attribute::forward_alpha, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA));
static_assert(same(Attribute::forward_beta, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA));
static_assert(same(Attribute::forward_convolution,
                   CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC));
static_assert(same(Attribute::forward_w, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W));
static_assert(same(Attribute::forward_x, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X));
static_assert(same(Attribute::forward_y, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y));
static_assert(same(Attribute::backward_data_alpha,
                   CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA));
static_assert(same(Attribute::backward_data_beta, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA));
static_assert(same(Attribute::backward_data_convolution,
                   CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC));
static_assert(same(Attribute::backward_data_w, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W));
static_assert(same(Attribute::backward_data_dx, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX));
static_assert(same(Attribute::backward_data_dy, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY));
static_assert(same(Attribute::backward_filter_alpha,
                   CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA));
static_assert(same(Attribute::backward_filter_beta,
                   CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA));
static_assert(same(Attribute::backward_filter_convolution,
                   CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC));
static_assert(same(Attribute::backward_filter_dw, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW));
static_assert(same(Attribute::backward_filter_x, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X));
static_assert(same(Attribute::backward_filter_dy, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY));
static_assert(same(Attribute::graph_handle, CUDNN_ATTR_OPERATIONGRAPH_HANDLE));
static_assert(same(Attribute::graph_operations, CUDNN_ATTR_OPERATIONGRAPH_OPS));
static_assert(same(Attribute::tensor_alignment, CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT));
static_assert(same(Attribute::tensor_data_type, CUDNN_ATTR_TENSOR_DATA_TYPE));
static_assert(same(Attribute::tensor_sizes, CUDNN_ATTR_TENSOR_DIMENSIONS));
static_assert(same(Attribute::tensor_strides, CUDNN_ATTR_TENSOR_STRIDES));
static_assert(same(Attribute::tensor_id, CUDNN_ATTR_TENSOR_UNIQUE_ID));
static_assert(same(Attribute::pack_ids, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS));
static_assert(same(Attribute::pack_pointers, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS));
static_assert(same(Attribute::pack_workspace, CUDNN_ATTR_VARIANT_PACK_WORKSPACE));
static_assert(same(Attribute::engine_graph, CUDNN_ATTR_ENGINE_OPERATION_GRAPH));
static_assert(same(Attribute::engine_index, CUDNN_ATTR_ENGINE_GLOBAL_INDEX));
static_assert(same(Attribute::engine_numerical_notes, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE));
static_assert(same(Attribute::engine_behaviours, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE));

static_assert(same(Type::handle, CUDNN_TYPE_HANDLE));
static_assert(same(Type::data_type, CUDNN_TYPE_DATA_TYPE));
static_assert(same(Type::int64, CUDNN_TYPE_INT64));
static_assert(same(Type::float32, CUDNN_TYPE_FLOAT));
static_assert(same(Type::float64, CUDNN_TYPE_DOUBLE));
static_assert(same(Type::pointer, CUDNN_TYPE_VOID_PTR));
static_assert(same(Type::convolution_mode, CUDNN_TYPE_CONVOLUTION_MODE));
static_assert(same(Type::heuristics_mode, CUDNN_TYPE_HEUR_MODE));
static_assert(same(Type::knob_type, CUDNN_TYPE_KNOB_TYPE));
static_assert(same(Type::numerical_note, CUDNN_TYPE_NUMERICAL_NOTE));
static_assert(same(Type::descriptor, CUDNN_TYPE_BACKEND_DESCRIPTOR));
static_assert(same(Type::behaviour, CUDNN_TYPE_BEHAVIOR_NOTE));

static_assert(same(DataType::f32, CUDNN_DATA_FLOAT));
static_assert(same(DataType::f64, CUDNN_DATA_DOUBLE));
static_assert(same(DataType::f16, CUDNN_DATA_HALF));
static_assert(same(DataType::bf16, CUDNN_DATA_BFLOAT16));
static_assert(same(ConvolutionMode::cross_correlation, CUDNN_CROSS_CORRELATION));
static_assert(same(Behaviour::runtime_compilation, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION));
static_assert(same(HeuristicsMode::fallback, CUDNN_HEUR_MODE_FALLBACK));
static_assert(same(HeuristicsMode::a, CUDNN_HEUR_MODE_A));

static_assert(same(Note::tensor_core, CUDNN_NUMERICAL_NOTE_TENSOR_CORE));
static_assert(same(Note::down_converts_inputs, CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS));
static_assert(same(Note::reduced_precision_reduction,
                   CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION));
static_assert(same(Note::fft, CUDNN_NUMERICAL_NOTE_FFT));
static_assert(same(Note::nondeterministic, CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC));
static_assert(same(Note::winograd, CUDNN_NUMERICAL_NOTE_WINOGRAD));
static_assert(same(Note::winograd_4x4, CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_4x4));
static_assert(same(Note::winograd_6x6, CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_6x6));
static_assert(same(Note::winograd_13x13, CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_13x13));

static_assert(same(Status::sublibrary_mismatch, CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH));
static_assert(same(Status::sublibrary_not_loaded, CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED));
static_assert(same(Status::bad_parameter, CUDNN_STATUS_BAD_PARAM));
static_assert(same(Status::not_supported, CUDNN_STATUS_NOT_SUPPORTED));
static_assert(same(Status::no_host_memory, CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED));
static_assert(same(Status::no_device_memory, CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED));

}  // namespace cudnn

namespace cublaslt {

static_assert(calls(&Api::version, cublasLtGetVersion));
static_assert(calls(&Api::status_string, cublasLtGetStatusString));
static_assert(calls(&Api::create_handle, cublasLtCreate));
static_assert(calls(&Api::create_operation, cublasLtMatmulDescCreate));
static_assert(calls(&Api::destroy_operation, cublasLtMatmulDescDestroy));
static_assert(calls(&Api::set_operation, cublasLtMatmulDescSetAttribute));
static_assert(calls(&Api::create_layout, cublasLtMatrixLayoutCreate));
static_assert(calls(&Api::destroy_layout, cublasLtMatrixLayoutDestroy));
static_assert(calls(&Api::set_layout, cublasLtMatrixLayoutSetAttribute));
static_assert(calls(&Api::create_preference, cublasLtMatmulPreferenceCreate));
static_assert(calls(&Api::destroy_preference, cublasLtMatmulPreferenceDestroy));
static_assert(calls(&Api::set_preference, cublasLtMatmulPreferenceSetAttribute));
static_assert(calls(&Api::heuristics, cublasLtMatmulAlgoGetHeuristic));
static_assert(calls(&Api::knob, cublasLtMatmulAlgoConfigGetAttribute));
static_assert(calls(&Api::multiply, cublasLtMatmul));

static_assert(same(DataType::f32, CUDA_R_32F));
static_assert(same(DataType::f16, CUDA_R_16F));
static_assert(same(DataType::bf16, CUDA_R_16BF));
static_assert(same(ComputeType::f32, CUBLAS_COMPUTE_32F));
static_assert(same(ComputeType::tf32, CUBLAS_COMPUTE_32F_FAST_TF32));
static_assert(same(kReductionInComputeType, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
static_assert(same(OfOperation::transpose_left, CUBLASLT_MATMUL_DESC_TRANSA));
static_assert(same(OfOperation::transpose_right, CUBLASLT_MATMUL_DESC_TRANSB));
static_assert(same(std::int32_t{false}, CUBLAS_OP_N));
static_assert(same(std::int32_t{true}, CUBLAS_OP_T));
static_assert(same(OfLayout::batch, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT));
static_assert(same(OfLayout::step, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET));
static_assert(same(OfPreference::workspace, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES));
static_assert(same(OfPreference::reductions, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK));
static_assert(same(OfPreference::alignment_a, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES));
static_assert(same(OfPreference::alignment_b, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES));
static_assert(same(OfPreference::alignment_c, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES));
static_assert(same(OfPreference::alignment_d, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES));
static_assert(same(Knob::kind, CUBLASLT_ALGO_CONFIG_ID));
static_assert(same(Knob::tile, CUBLASLT_ALGO_CONFIG_TILE_ID));
static_assert(same(Knob::splits, CUBLASLT_ALGO_CONFIG_SPLITK_NUM));
static_assert(same(Knob::swizzle, CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING));
static_assert(same(Knob::custom, CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION));
static_assert(same(Knob::stages, CUBLASLT_ALGO_CONFIG_STAGES_ID));
static_assert(same(Knob::cluster, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID));
static_assert(same(Status::no_memory, CUBLAS_STATUS_ALLOC_FAILED));
static_assert(same(Status::invalid_value, CUBLAS_STATUS_INVALID_VALUE));
static_assert(same(Status::wrong_architecture, CUBLAS_STATUS_ARCH_MISMATCH));
static_assert(same(Status::not_supported, CUBLAS_STATUS_NOT_SUPPORTED));

static_assert(passes_as<Algorithm, cublasLtMatmulHeuristicResult_t>());
static_assert(SAME_FIELD(Algorithm, opaque, cublasLtMatmulHeuristicResult_t, algo));
static_assert(SAME_FIELD(Algorithm, workspace_size, cublasLtMatmulHeuristicResult_t,
                         workspaceSize));
static_assert(SAME_FIELD(Algorithm, status, cublasLtMatmulHeuristicResult_t, state));
static_assert(SAME_FIELD(Algorithm, waves, cublasLtMatmulHeuristicResult_t, wavesCount));
static_assert(SAME_FIELD(Algorithm, reserved, cublasLtMatmulHeuristicResult_t, reserved));

}  // namespace cublaslt
}  // namespace faltung::gpu
