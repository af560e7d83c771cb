// The C interface: structs that may be of another version come in, and no exception goes out.
#include <algorithm>
#include <cstddef>
#include <cstring>
#include <new>
#include <string>

#include "api/call_cache.hpp"
#include "faltung/faltung.h"
#include "planner/key.hpp"
#include "support/text.hpp"

struct faltung_plan {  // NOLINT(readability-identifier-naming)
  faltung::Call call;
  std::string recipe;
};

namespace faltung {
namespace {

thread_local std::string last_error;

template <class Work>
faltung_status guarded(Work work) noexcept {
  const auto fail = [](faltung_status status, const std::exception& error) {
    last_error = error.what();
    return status;
  };
  try {
    work();
    return FALTUNG_OK;
  } catch (const ArgumentError& error) {
    return fail(FALTUNG_BAD_ARGUMENT, error);
  } catch (const OutOfMemoryError& error) {
    return fail(FALTUNG_OUT_OF_MEMORY, error);
  } catch (const std::bad_alloc& error) {
    return fail(FALTUNG_OUT_OF_MEMORY, error);
  } catch (const std::exception& error) {
    return fail(FALTUNG_FAILED, error);
  }
}

template <class T>
T* non_null(std::string_view name, T* pointer) {
  if (pointer == nullptr) reject(name, "a pointer", "null");
  return pointer;
}

/// The caller's struct over the defaults: fields that its version lacks keep theirs. Part of a
/// field would make a value that nobody gave, such as half an address, so `fields` lists them all.
template <class Struct, class... Field>
Struct read(std::string_view name, const Struct* given, Struct defaults,
            Field Struct::*... fields) {
  static_assert(
      sizeof(Struct) - (sizeof(std::size_t) + ... + sizeof(Field)) <= sizeof(std::int32_t),
      "a field is missing from the list");
  if (given == nullptr) return defaults;
  const std::size_t size = given->struct_size;
  if (size < sizeof(std::size_t) || size > sizeof(Struct)) {
    reject(name, concat("a struct_size of at most this version's ", sizeof(Struct), ", and set"),
           size);
  }
  const auto is_cut = [&]<class T>(const T& field) {
    const std::size_t offset =
        reinterpret_cast<const char*>(&field) - reinterpret_cast<const char*>(&defaults);
    return offset < size && size < offset + sizeof(T);
  };
  if ((is_cut(defaults.*fields) || ...))
    reject(name, "a struct_size that ends between fields", size);
  std::memcpy(&defaults, given, size);
  return defaults;
}

/// The C constants count up from zero as the C++ enumerators do.
template <class Enum>
Enum to_enum(std::string_view name, std::int32_t value, Enum last) {
  if (value < 0 || value > static_cast<int>(last)) {
    reject(name, concat("a constant from 0 to ", static_cast<int>(last)), value);
  }
  return static_cast<Enum>(value);
}

Dims to_dims(std::string_view name, const int64_t* values, std::int32_t rank) {
  if (rank < 1 || rank > 5) reject(name, "a rank of 1 to 5", rank);
  return {non_null(name, values), values + rank};
}

Tensor to_tensor(std::string_view name, const faltung_tensor& given) {
  using S = faltung_tensor;
  const S c =
      read(name, &given, FALTUNG_TENSOR_INIT(nullptr, 0, nullptr), &S::data, &S::rank, &S::sizes,
           &S::strides, &S::dtype, &S::device_kind, &S::device_index, &S::reserved);
  Tensor tensor{
      .data = c.data,
      .dtype = to_enum("dtype", c.dtype, DType::i32),
      .device = {to_enum("device_kind", c.device_kind, Device::Kind::hip), c.device_index},
      .sizes = to_dims(name, c.sizes, c.rank)};
  tensor.strides =
      c.strides != nullptr ? to_dims(name, c.strides, c.rank) : dense_strides(tensor.sizes);
  return tensor;
}

NamedTensors to_tensors(const faltung_tensors* given) {
  using S = faltung_tensors;
  const S c =
      read("tensors", non_null("tensors", given), FALTUNG_TENSORS_INIT, &S::x, &S::w, &S::bias,
           &S::y, &S::dx, &S::dw, &S::db, &S::dy, &S::ddx, &S::ddw, &S::ddb, &S::ddy, &S::residual,
           &S::segments, &S::history, &S::next_history, &S::dhistory, &S::moments);
  const std::initializer_list<std::pair<const char*, const faltung_tensor*>> all{
      {"x", c.x},
      {"w", c.w},
      {"bias", c.bias},
      {"y", c.y},
      {"dx", c.dx},
      {"dw", c.dw},
      {"db", c.db},
      {"dy", c.dy},
      {"ddx", c.ddx},
      {"ddw", c.ddw},
      {"ddb", c.ddb},
      {"ddy", c.ddy},
      {"residual", c.residual},
      {"segments", c.segments},
      {"history", c.history},
      {"next_history", c.next_history},
      {"dhistory", c.dhistory},
      {"moments", c.moments}};
  NamedTensors tensors;
  for (const auto& [name, tensor] : all) {
    if (tensor != nullptr) tensors.emplace_back(name, to_tensor(name, *tensor));
  }
  if (tensors.empty()) reject("tensors", "at least one", "none");
  return tensors;
}

/// `rank` is that of the tensors. Where it is out of range, checking them will say so.
ConvOptions to_options(const faltung_options* given, std::size_t rank) {
  using S = faltung_options;
  const S c =
      read("options", given, FALTUNG_OPTIONS_INIT, &S::stride, &S::dilation, &S::padding_before,
           &S::padding_after, &S::output_padding, &S::groups, &S::padding_rule, &S::transposed,
           &S::accumulate, &S::reserved, &S::padding_mode, &S::activation, &S::slope);
  const std::size_t axes = std::clamp<std::size_t>(rank, 3, 5) - 2;
  std::vector<Padding> padding;
  std::vector<PaddingMode> modes;
  for (std::size_t i = 0; i < axes; ++i) {
    padding.emplace_back(c.padding_before[i], c.padding_after[i]).rule =
        to_enum("padding_rule", c.padding_rule[i], Padding::Rule::causal);
    modes.push_back(to_enum("padding_mode", c.padding_mode[i], PaddingMode::circular));
  }
  return {
      .stride = Dims(c.stride, c.stride + axes),
      .padding = std::move(padding),
      .dilation = Dims(c.dilation, c.dilation + axes),
      .groups = c.groups,
      .transposed = c.transposed != 0,
      .output_padding = Dims(c.output_padding, c.output_padding + axes),
      .accumulate = c.accumulate != 0,
      .padding_mode = std::move(modes),
      .activation = {to_enum("activation", c.activation, Activation::Kind::hardswish), c.slope}};
}

Policy to_policy(const faltung_policy* given) {
  using S = faltung_policy;
  const S c = read("policy", given, FALTUNG_POLICY_INIT, &S::max_workspace, &S::solvers, &S::search,
                   &S::deterministic, &S::tf32, &S::transforms, &S::vendor, &S::reserved);
  return {.search = to_enum("search", c.search, Search::background),
          .deterministic = c.deterministic != 0,
          .math = {.tf32 = c.tf32 != 0, .transforms = c.transforms != 0},
          .max_workspace = c.max_workspace,
          .vendor = c.vendor != 0,
          .solvers = c.solvers != nullptr ? c.solvers : ""};
}

faltung_context read_context(const faltung_context* given) {
  using S = faltung_context;
  return read("context", given, FALTUNG_CONTEXT_INIT, &S::stream, &S::allocate, &S::deallocate,
              &S::user, &S::threads, &S::reserved);
}

class CallerContext final : private Allocator {
 public:
  explicit CallerContext(const faltung_context* given) : c_(read_context(given)) {
    if ((c_.allocate == nullptr) != (c_.deallocate == nullptr)) {
      reject("context", "both allocate and deallocate, or neither", "one");
    }
  }

  Context get() { return {c_.stream, c_.allocate != nullptr ? this : nullptr, c_.threads}; }

 private:
  void* allocate(std::size_t bytes, Device /*device*/, void* stream) override {
    return c_.allocate(c_.user, bytes, stream);
  }
  void deallocate(void* block, Device /*device*/, void* stream) noexcept override {
    c_.deallocate(c_.user, block, stream);
  }

  faltung_context c_;
};

ConvOptions to_options(const faltung_options* given, const NamedTensors& tensors) {
  std::size_t rank = 0;
  for (const auto& [name, tensor] : tensors) rank = std::max(rank, tensor.sizes.size());
  return to_options(given, rank);
}

Operation to_operation(std::int32_t operation) {
  return to_enum("operation", operation, Operation::double_backward);
}

}  // namespace
}  // namespace faltung

using namespace faltung;

const char* faltung_version() { return FALTUNG_VERSION; }

const char* faltung_last_error() { return last_error.c_str(); }

faltung_status faltung_output_sizes(int32_t rank, const int64_t* x_sizes, const int64_t* w_sizes,
                                    const faltung_options* options, int64_t* y_sizes) {
  return guarded([&] {
    const Dims x = to_dims("x_sizes", x_sizes, rank);
    const Dims y =
        conv_output_sizes(x, to_dims("w_sizes", w_sizes, rank), to_options(options, x.size()));
    std::copy(y.begin(), y.end(), non_null("y_sizes", y_sizes));
  });
}

faltung_status faltung_run(int32_t operation, const faltung_tensors* tensors,
                           const faltung_options* options, const faltung_policy* policy,
                           const faltung_context* context) {
  return guarded([&] {
    const NamedTensors named = to_tensors(tensors);
    CallerContext caller(context);
    run_once(to_operation(operation), named, to_options(options, named),
             {.policy = to_policy(policy), .context = caller.get()});
  });
}

faltung_status faltung_plan_create(int32_t operation, const faltung_tensors* tensors,
                                   const faltung_options* options, const faltung_policy* policy,
                                   const faltung_context* context, faltung_plan** plan) {
  return guarded([&] {
    *non_null("plan", plan) = nullptr;
    const NamedTensors named = to_tensors(tensors);
    CallerContext caller(context);
    Execution execution{.policy = to_policy(policy), .context = caller.get()};
    if (is_in_background(execution.policy)) execution.policy.search = Search::measure;
    Call call(to_operation(operation), named, to_options(options, named), execution);
    std::vector<std::string> recipes;
    recipes.reserve(call.plans().size());
    for (const auto& each : call.plans()) recipes.push_back(each->recipe());
    *plan = new faltung_plan{std::move(call), join(recipes, "; ")};
  });
}

faltung_status faltung_plan_run(const faltung_plan* plan, const faltung_tensors* tensors,
                                void* workspace, size_t workspace_size,
                                const faltung_context* context) {
  return guarded([&] {
    const Call& call = non_null("plan", plan)->call;
    call.run(call.addresses_of(to_tensors(tensors)),
             {static_cast<std::byte*>(workspace), workspace_size}, CallerContext(context).get());
  });
}

size_t faltung_plan_workspace_size(const faltung_plan* plan) {
  return plan != nullptr ? plan->call.workspace_size() : 0;
}

const char* faltung_plan_recipe(const faltung_plan* plan) {
  return plan != nullptr ? plan->recipe.c_str() : "";
}

void faltung_plan_destroy(faltung_plan* plan) { delete plan; }
