// The kernels that take the place of Paddle's own, in its table for the CPU.
//
// Each has the signature that Paddle's header gives the original. It writes its call as the text of
// python/binding/description.hpp, and hands that to faltung. If faltung is off or declines, the
// original runs. This file is compiled on the user's machine, as C++17.
#include <paddle/common/flags.h>
#include <paddle/phi/backends/cpu/cpu_context.h>
#include <paddle/phi/core/kernel_registry.h>
#include <paddle/phi/kernels/conv_grad_kernel.h>
#include <paddle/phi/kernels/conv_kernel.h>
#include <paddle/phi/kernels/conv_transpose_grad_kernel.h>
#include <paddle/phi/kernels/conv_transpose_kernel.h>
#include <paddle/phi/kernels/cpu/conv_util.h>

#include <algorithm>
#include <array>
#include <memory>
#include <string>
#include <vector>

namespace {

using phi::CPUContext;
using phi::DenseTensor;
using Dims = std::vector<int64_t>;

struct Policy {
  std::string fields;
  const bool* deterministic;  // Paddle's flags, where this build has them.
  const bool* exhaustive;
};

bool (*serve)(const char* description, void* const* addresses, std::size_t count) = nullptr;
std::shared_ptr<const Policy> current_policy;  // Null while faltung is off.

/// faltung's names for a kernel's tensors, in their order.
struct Operation {
  const char* name;
  std::vector<const char*> tensors;
};

const Operation kForward{"forward", {"x", "w", "y"}};
const Operation kBackward{"backward", {"x", "w", "dy", "dx", "dw"}};
const Operation kDoubleBackward{"double_backward",
                                {"x", "w", "dy", "ddx", "ddw", "dx", "dw", "ddy"}};

/// The kernels differ in the order of their arguments, but not among those of one type.
struct Arguments {
  std::vector<const DenseTensor*> tensors;  // Null where one is not given.
  std::vector<DenseTensor*> outputs;
  std::vector<Dims> lists;  // The strides and the paddings come first, and the dilations last.
  std::vector<std::string> words;  // The padding's algorithm, and the data's format.
  int groups = 1;

  void take(const DenseTensor& input) { tensors.push_back(&input); }
  void take(const paddle::optional<DenseTensor>& input) { tensors.push_back(input.get_ptr()); }
  void take(DenseTensor* output) { tensors.push_back(outputs.emplace_back(output)); }
  void take(const std::vector<int>& list) { lists.emplace_back(list.begin(), list.end()); }
  void take(const phi::IntArray& /*output_size*/) {}  // The result has been given its sizes.
  void take(const std::string& word) { words.push_back(word); }
  void take(int count) { groups = count; }
};

std::string list_of(const Dims& numbers) {
  std::string text;
  for (const int64_t number : numbers) text += (text.empty() ? "" : ",") + std::to_string(number);
  return '[' + text + ']';
}

/// Sizes or strides in faltung's order, which is batch, channels and then space.
Dims logical(const phi::DDim& dims, bool is_last) {
  Dims values = common::vectorize(dims);
  if (is_last) std::rotate(values.begin() + 1, values.end() - 1, values.end());
  return values;
}

bool is_channels_last(const Arguments& arguments) {
  return arguments.words[1] == "NHWC" || arguments.words[1] == "NDHWC";
}

std::string describe_windows(const Arguments& arguments, bool transposed) {
  const auto extents = [&](std::size_t tensor, bool is_last) {
    const Dims sizes = logical(arguments.tensors[tensor]->dims(), is_last);
    return Dims(sizes.begin() + 2, sizes.end());
  };
  const Dims x = extents(0, is_channels_last(arguments));
  const Dims kernel = extents(1, false);
  const Dims y = extents(2, is_channels_last(arguments));
  const Dims& strides = arguments.lists[0];
  Dims paddings = arguments.lists[1];
  Dims dilations = arguments.lists.back();
  phi::UpdatePaddingAndDilation(&paddings, &dilations, arguments.words[0], common::make_ddim(x),
                                strides, kernel);

  std::string pairs;
  Dims output_padding(x.size());
  for (std::size_t i = 0; i < x.size(); ++i) {
    const int64_t before = paddings[2 * i];
    int64_t after = paddings[2 * i + 1];
    if (transposed) {
      const int64_t cut =
          (x[i] - 1) * strides[i] + (kernel[i] - 1) * dilations[i] + 1 - before - y[i];
      after = std::max<int64_t>(cut, 0);
      output_padding[i] = after - cut;
    }
    pairs += (i == 0 ? "" : ",") + list_of({before, after});
  }
  return R"("stride":)" + list_of(strides) + R"(,"padding":[)" + pairs + R"(],"dilation":)" +
         list_of(dilations) + R"(,"output_padding":)" + list_of(output_padding) + R"(,"groups":)" +
         std::to_string(arguments.groups) + R"(,"transposed":)" + (transposed ? "true" : "false");
}

/// Paddle has its own answer to anything else, or its own error.
bool is_plain(const Arguments& arguments) {
  const DenseTensor& x = *arguments.tensors[0];
  const auto rank = static_cast<std::size_t>(x.dims().size());
  const auto is_like_x = [&](const DenseTensor* tensor) {
    return tensor == nullptr ||
           (tensor->numel() > 0 && tensor->dtype() == x.dtype() &&
            tensor->dims().size() == x.dims().size() && tensor->meta().is_contiguous());
  };
  return arguments.lists[0].size() + 2 == rank && arguments.lists.back().size() + 2 == rank &&
         std::all_of(arguments.tensors.begin(), arguments.tensors.end(), is_like_x);
}

bool run(const Operation& operation, bool transposed, const Arguments& arguments,
         const Policy& policy, const CPUContext& context) {
  if (arguments.tensors.size() != operation.tensors.size() || !is_plain(arguments)) return false;
  const phi::DataType dtype = arguments.tensors[0]->dtype();
  for (DenseTensor* output : arguments.outputs) {
    if (output != nullptr) context.Alloc(output, dtype);
  }

  std::string tensors;
  std::vector<void*> addresses;
  for (std::size_t i = 0; i < arguments.tensors.size(); ++i) {
    const DenseTensor* tensor = arguments.tensors[i];
    if (tensor == nullptr || !tensor->has_allocation()) continue;
    const std::string name = operation.tensors[i];
    const bool is_last = name.back() != 'w' && is_channels_last(arguments);
    tensors += (addresses.empty() ? R"({"name":")" : R"(,{"name":")") + name + R"(","sizes":)" +
               list_of(logical(tensor->dims(), is_last)) + R"(,"strides":)" +
               list_of(logical(common::stride(tensor->dims()), is_last)) + '}';
    addresses.push_back(const_cast<void*>(tensor->data()));
  }

  std::string text = R"({"operation":")" + std::string(operation.name) + R"(","dtype":")" +
                     (dtype == phi::DataType::FLOAT32 ? "f32" : "f64") + R"(","tensors":[)" +
                     tensors + "]," + describe_windows(arguments, transposed) + ',' + policy.fields;
  if (policy.deterministic != nullptr && *policy.deterministic) text += R"(,"deterministic":true)";
  if (policy.exhaustive != nullptr && *policy.exhaustive) text += R"(,"search":"exhaustive")";
  return serve((text + '}').c_str(), addresses.data(), addresses.size());
}

/// What is put into Paddle's table under one name and dtype.
struct Entry {
  const char* name;
  phi::KernelKey key;
  phi::Kernel kernel;
  phi::Kernel* original;
};

/// kRow only gives each row of the table code of its own.
template <int kRow, class Signature>
struct Replacement;

template <int kRow, class... Types>
struct Replacement<kRow, void(const CPUContext&, Types...)> {
  static inline const char* name;
  static inline const Operation* operation;
  static inline std::array<phi::Kernel, 2> originals;  // For f32 and f64.

  template <bool kIsDouble>
  static void kernel(const CPUContext& context, Types... values) {
    if (const auto policy = std::atomic_load(&current_policy)) {
      Arguments arguments;
      (arguments.take(values), ...);
      const bool transposed = std::string(name).find("transpose") != std::string::npos;
      if (run(*operation, transposed, arguments, *policy, context)) return;
    }
    const phi::Kernel& original = originals[kIsDouble];
    if (!original.IsValid())
      PADDLE_THROW(
          common::errors::NotFound("The kernel `%s` is not registered for the CPU.", name));
    original.GetVariadicKernelFn<void (*)(const phi::DeviceContext&, Types...)>()(context,
                                                                                  values...);
  }

  template <bool kIsDouble>
  static Entry entry() {
    const phi::KernelKey key(phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT,
                             kIsDouble ? phi::DataType::FLOAT64 : phi::DataType::FLOAT32);
    phi::Kernel ours(PHI_KERNEL(kernel<kIsDouble>), PHI_VARIADIC_KERNEL(kernel<kIsDouble>));
    phi::KernelArgsParseFunctor<decltype(&kernel<kIsDouble>)>::Parse(key, ours.mutable_args_def());
    return {name, key, ours, &originals[kIsDouble]};
  }
};

template <int kRow, class Signature>
void add(std::vector<Entry>& entries, const char* name, const Operation& operation) {
  using Row = Replacement<kRow, Signature>;
  Row::name = name;
  Row::operation = &operation;
  entries.push_back(Row::template entry<false>());
  entries.push_back(Row::template entry<true>());
}

std::vector<Entry> all_entries() {
  std::vector<Entry> entries;
#define FALTUNG_ROW(name, operation, like) \
  add<__LINE__, decltype(phi::like<float, CPUContext>)>(entries, name, operation)
  FALTUNG_ROW("conv2d", kForward, ConvKernel);
  FALTUNG_ROW("conv2d_grad", kBackward, ConvGradKernel);
  FALTUNG_ROW("conv2d_double_grad", kDoubleBackward, ConvGradGradKernel);
  FALTUNG_ROW("conv3d", kForward, Conv3DKernel);
  FALTUNG_ROW("conv3d_grad", kBackward, Conv3DGradKernel);
  FALTUNG_ROW("conv3d_double_grad", kDoubleBackward, Conv3DDoubleGradKernel);
  FALTUNG_ROW("depthwise_conv2d", kForward, DepthwiseConvKernel);
  FALTUNG_ROW("depthwise_conv2d_grad", kBackward, DepthwiseConvGradKernel);
  FALTUNG_ROW("conv2d_transpose", kForward, Conv2dTransposeKernel);
  FALTUNG_ROW("conv2d_transpose_grad", kBackward, Conv2dTransposeGradKernel);
  FALTUNG_ROW("conv3d_transpose", kForward, Conv3dTransposeKernel);
  FALTUNG_ROW("conv3d_transpose_grad", kBackward, Conv3dTransposeGradKernel);
  FALTUNG_ROW("depthwise_conv2d_transpose", kForward, DepthwiseConv2dTransposeKernel);
  FALTUNG_ROW("depthwise_conv2d_transpose_grad", kBackward, DepthwiseConv2dTransposeGradKernel);
  // Paddle has these two only for GPUs. No header declares the first, whose signature is the 3D
  // one.
  FALTUNG_ROW("depthwise_conv2d_double_grad", kDoubleBackward, Conv3DDoubleGradKernel);
  FALTUNG_ROW("conv2d_transpose_double_grad", kDoubleBackward, Conv2dTransposeDoubleGradKernel);
#undef FALTUNG_ROW
  return entries;
}

bool have_same_arguments(const phi::KernelArgsDef& a, const phi::KernelArgsDef& b) {
  const auto is_same = [](const auto& one, const auto& other) {
    return one.type_index == other.type_index;
  };
  return a.input_defs().size() == b.input_defs().size() &&
         a.output_defs().size() == b.output_defs().size() &&
         std::equal(a.attribute_defs().begin(), a.attribute_defs().end(),
                    b.attribute_defs().begin(), b.attribute_defs().end(), is_same);
}

const bool* flag_named(const char* name) {
  const auto found = phi::GetExportedFlagInfoMap().find(name);
  return found == phi::GetExportedFlagInfoMap().end()
             ? nullptr
             : static_cast<const bool*>(found->second.value_ptr);
}

}  // namespace

/// Returns null. Or it changes nothing, and returns the name of a kernel that does not fit.
extern "C" const char* faltung_install(decltype(serve) handler) {
  serve = handler;
  auto& table = phi::KernelFactory::Instance().kernels();
  const std::vector<Entry> entries = all_entries();
  for (const Entry& entry : entries) {
    *entry.original = phi::KernelFactory::Instance().SelectKernel(entry.name, entry.key);
    if (entry.original->IsValid() &&
        !have_same_arguments(entry.kernel.args_def(), entry.original->args_def())) {
      return entry.name;
    }
  }
  for (const Entry& entry : entries) table[entry.name][entry.key] = entry.kernel;
  return nullptr;
}

/// Null fields turn faltung off.
extern "C" void faltung_set_policy(const char* fields, const char* deterministic_flag,
                                   const char* exhaustive_flag) {
  std::shared_ptr<const Policy> policy;
  if (fields != nullptr) {
    policy = std::make_shared<const Policy>(
        Policy{fields, flag_named(deterministic_flag), flag_named(exhaustive_flag)});
  }
  std::atomic_store(&current_policy, policy);
}
