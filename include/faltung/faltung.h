// faltung's C interface. faltung/conv.hpp says what is computed, and in which order the axes come.
//
// Every struct starts with its own size, so that later versions can add fields without breaking
// programs that are already compiled. Begin each from its macro, which also sets the defaults:
//
//   faltung_options options = FALTUNG_OPTIONS_INIT;
//   options.groups = 4;
//
// A null pointer to options, a policy or a context stands for those defaults. Every function may be
// called from any thread.
#pragma once

// NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C.
#include <stddef.h>
#include <stdint.h>

#include "faltung/export.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t faltung_status;
enum {
  FALTUNG_OK = 0,
  FALTUNG_BAD_ARGUMENT = 1,   ///< No output was touched.
  FALTUNG_OUT_OF_MEMORY = 2,  ///< No output was touched, unless the host's own heap ran out.
  FALTUNG_FAILED = 3,  ///< Anything else, such as a missing GPU, or no solver for the problem.
};

enum { FALTUNG_FORWARD = 0, FALTUNG_BACKWARD = 1, FALTUNG_DOUBLE_BACKWARD = 2 };
enum { FALTUNG_F32 = 0, FALTUNG_F64 = 1, FALTUNG_BF16 = 2, FALTUNG_F16 = 3, FALTUNG_I32 = 4 };
enum { FALTUNG_CPU = 0, FALTUNG_CUDA = 1, FALTUNG_HIP = 2 };
enum { FALTUNG_PADDING_COUNTS = 0, FALTUNG_PADDING_SAME = 1, FALTUNG_PADDING_CAUSAL = 2 };
enum { FALTUNG_ZEROS = 0, FALTUNG_REFLECT = 1, FALTUNG_REPLICATE = 2, FALTUNG_CIRCULAR = 3 };
enum {
  FALTUNG_NO_ACTIVATION = 0,
  FALTUNG_RELU = 1,
  FALTUNG_RELU6 = 2,
  FALTUNG_LEAKY_RELU = 3,
  FALTUNG_SILU = 4,
  FALTUNG_GELU = 5,
  FALTUNG_HARDSWISH = 6
};
enum {
  FALTUNG_SEARCH_ESTIMATE = 0,
  FALTUNG_SEARCH_MEASURE = 1,
  FALTUNG_SEARCH_EXHAUSTIVE = 2,
  FALTUNG_SEARCH_BACKGROUND = 3 /* A faltung_plan never changes, so for one this means MEASURE. */
};

/// A view of the caller's memory.
typedef struct faltung_tensor {
  size_t struct_size;
  void* data;
  int32_t rank;            ///< 3 to 5; 1 for a bias or segments.
  const int64_t* sizes;    ///< Batch, channels, spatial.
  const int64_t* strides;  ///< In elements. Null means dense, in the order of the sizes.
  int32_t dtype;
  int32_t device_kind;
  int32_t device_index;
  int32_t reserved;
} faltung_tensor;
#define FALTUNG_TENSOR_INIT(data, rank, sizes) \
  {sizeof(faltung_tensor), (data), (rank), (sizes), NULL, FALTUNG_F32, FALTUNG_CPU, 0, 0}

/// The tensors of a call. Those that are not given, or not wanted, are null.
///
///   operation                 reads                                     writes
///   FALTUNG_FORWARD           x, w, bias, residual, segments, history   y, next_history, moments
///   FALTUNG_BACKWARD          x, w, dy, bias, segments, history         dx, dw, db, dhistory
///   FALTUNG_DOUBLE_BACKWARD   x, w, dy, ddx, ddw, ddb                   ddy, dx, dw
typedef struct faltung_tensors {
  size_t struct_size;
  const faltung_tensor *x, *w, *bias, *y;
  const faltung_tensor *dx, *dw, *db, *dy;
  const faltung_tensor *ddx, *ddw, *ddb, *ddy;
  const faltung_tensor* residual;  ///< Is added to y before the activation.
  const faltung_tensor *segments, *history, *next_history, *dhistory;
  const faltung_tensor* moments;  ///< Each channel's mean and variance in y; see faltung/conv.hpp.
} faltung_tensors;
#define FALTUNG_TENSORS_INIT \
  {sizeof(faltung_tensors), 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}

/// Each array has one entry for each spatial axis, from index 0. The rest are ignored.
typedef struct faltung_options {
  size_t struct_size;
  int64_t stride[3];
  int64_t dilation[3];
  int64_t padding_before[3];
  int64_t padding_after[3];
  int64_t output_padding[3];
  int64_t groups;
  int32_t padding_rule[3];  ///< Other than FALTUNG_PADDING_COUNTS, it replaces the two counts.
  int32_t transposed;
  int32_t accumulate;  ///< Add to the outputs instead of overwriting them.
  int32_t reserved;
  int32_t padding_mode[3];  ///< What the padding holds. Only FALTUNG_ZEROS if transposed.
  int32_t activation;       ///< Of y. Not for FALTUNG_DOUBLE_BACKWARD, nor with `accumulate`.
  double slope;             ///< Of FALTUNG_LEAKY_RELU.
} faltung_options;
#define FALTUNG_OPTIONS_INIT \
  {sizeof(faltung_options), {1, 1, 1}, {1, 1, 1}, {0}, {0}, {0}, 1, {0}, 0, 0, 0, {0}, 0, 0.01}

/// What the planner may do; see faltung/policy.hpp.
typedef struct faltung_policy {
  size_t struct_size;
  uint64_t max_workspace;
  const char* solvers;  ///< Null allows all.
  int32_t search;
  int32_t deterministic;
  int32_t tf32;
  int32_t transforms;
  int32_t vendor;
  int32_t reserved;
} faltung_policy;
#define FALTUNG_POLICY_INIT \
  {sizeof(faltung_policy), UINT64_C(4) << 30, NULL, FALTUNG_SEARCH_MEASURE, 0, 0, 0, 1, 0}

/// What a call borrows from its caller; see faltung/context.hpp.
typedef struct faltung_context {
  size_t struct_size;
  void* stream;  ///< A cudaStream_t or hipStream_t.
  /// Optional, but both or neither. Returns device memory aligned to 64 bytes, or null.
  void* (*allocate)(void* user, size_t bytes, void* stream);
  void (*deallocate)(void* user, void* block, void* stream);
  void* user;
  int32_t threads;  ///< On the CPU. Zero follows OpenMP.
  int32_t reserved;
} faltung_context;
#define FALTUNG_CONTEXT_INIT {sizeof(faltung_context), NULL, NULL, NULL, NULL, 0, 0}

/// The kernels chosen for one operation on tensors of one shape.
typedef struct faltung_plan faltung_plan;

/// Such as "0.1.0".
FALTUNG_API const char* faltung_version(void);

/// Why this thread's latest failed call failed. Valid until its next one fails.
FALTUNG_API const char* faltung_last_error(void);

/// Writes the `rank` sizes of y.
FALTUNG_API faltung_status faltung_output_sizes(int32_t rank, const int64_t* x_sizes,
                                                const int64_t* w_sizes,
                                                const faltung_options* options, int64_t* y_sizes);

/// Checks, plans and runs. The plan is remembered, so only the first call of a shape is slow.
FALTUNG_API faltung_status faltung_run(int32_t operation, const faltung_tensors* tensors,
                                       const faltung_options* options, const faltung_policy* policy,
                                       const faltung_context* context);

/// Checks and plans. Of a tensor's `data` it takes only the alignment, and null stands for 16
/// bytes. On failure *plan is null.
FALTUNG_API faltung_status faltung_plan_create(int32_t operation, const faltung_tensors* tensors,
                                               const faltung_options* options,
                                               const faltung_policy* policy,
                                               const faltung_context* context, faltung_plan** plan);

/// Runs a plan on tensors like those that it was made for, and at least as aligned, up to 16 bytes.
/// The workspace is aligned to 64 bytes. Never allocates device memory, compiles or synchronises.
FALTUNG_API faltung_status faltung_plan_run(const faltung_plan* plan,
                                            const faltung_tensors* tensors, void* workspace,
                                            size_t workspace_size, const faltung_context* context);

FALTUNG_API size_t faltung_plan_workspace_size(const faltung_plan* plan);

/// The kernel of each pass, separated by "; ". Valid as long as the plan.
FALTUNG_API const char* faltung_plan_recipe(const faltung_plan* plan);

/// Takes null too.
FALTUNG_API void faltung_plan_destroy(faltung_plan* plan);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, readability-identifier-naming)
