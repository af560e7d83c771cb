// MIOpen's immediate mode, in plain loops. It shares no declaration with the solver, and refuses
// whatever miopen.h does not allow. That mode has no alpha or beta: it always overwrites.
#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <list>
#include <mutex>
#include <numeric>
#include <set>
#include <tuple>

#include "problem/scalars.hpp"
#include "simulation.hpp"

using simulation::require;
using std::int64_t;
using Ints = std::vector<int>;

constexpr int kBadParameter = 3;
constexpr int kHalf = 0;
constexpr int kFloat = 1;
constexpr int kBFloat16 = 5;

// NOLINTBEGIN(misc-use-internal-linkage): exported functions take these.
struct Solution {
  float time;
  std::size_t workspace_size;
  std::uint64_t solution_id;
  int algorithm;
};

struct Tensor {
  int type = -1;
  Ints sizes;
  Ints strides;

  [[nodiscard]] int64_t elements() const {
    return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
  }
  [[nodiscard]] bool is_packed(bool channels_last) const {
    const auto packed = [&](std::size_t axis) {
      int64_t stride = axis == 0 || (channels_last && axis > 1) ? sizes[1] : 1;
      if (channels_last && axis == 1) return stride;
      for (std::size_t inner = std::max<std::size_t>(axis + 1, 2); inner < sizes.size(); ++inner) {
        stride *= sizes[inner];
      }
      return stride;
    };
    for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
      if (strides[axis] != packed(axis)) return false;
    }
    return true;
  }
  auto operator<=>(const Tensor&) const = default;
};

struct Convolution {
  Ints pads;
  Ints strides;
  Ints dilations;
  int groups = 1;
  bool deterministic = false;
  int alternative_f16 = -1;

  auto operator<=>(const Convolution&) const = default;
};

enum class Writes : std::uint8_t { x, w, y };

struct Call {
  Writes writes;
  Tensor x, w, y;
  Convolution convolution;

  [[nodiscard]] const Tensor& output() const {
    return *std::array{&x, &w, &y}.at(static_cast<std::size_t>(writes));
  }
  auto operator<=>(const Call&) const = default;
};

struct Handle {
  int device = simulation::current_device();
  void* stream = nullptr;
  std::set<std::pair<Call, std::uint64_t>> compiled;
  std::mutex in_use;
};
// NOLINTEND(misc-use-internal-linkage)

namespace {

std::mutex mutex;
std::list<Handle> handles;
std::set<const void*> descriptors;
std::atomic<void*> latest_stream;

int status(bool holds) { return holds ? 0 : kBadParameter; }

template <class Descriptor>
int create(Descriptor** made) {
  const std::scoped_lock lock(mutex);
  descriptors.insert(*made = new Descriptor());
  return 0;
}

template <class Descriptor>
int destroy(Descriptor* descriptor) {
  const std::scoped_lock lock(mutex);
  if (!require(descriptors.erase(descriptor) == 1, "only a live descriptor is destroyed")) {
    return kBadParameter;
  }
  delete descriptor;
  return 0;
}

template <class Descriptor>
Descriptor read(const Descriptor* descriptor) {
  const std::scoped_lock lock(mutex);
  return require(descriptors.contains(descriptor), "a descriptor is live") ? *descriptor
                                                                           : Descriptor();
}

bool is_sound(const Handle& handle, const Call& call) {
  const auto& [writes, x, w, y, convolution] = call;
  const std::size_t rank = convolution.pads.size();
  const auto all = [tensors = std::array{&x, &w, &y}](auto test) {
    return std::all_of(tensors.begin(), tensors.end(), [&](auto* each) { return test(*each); });
  };
  if (!require(rank > 0 && all([&](const Tensor& t) { return t.sizes.size() == rank + 2; }),
               "descriptors are set, with one rank")) {
    return false;
  }
  bool extents = x.sizes[0] == y.sizes[0] && x.sizes[1] == w.sizes[1] * convolution.groups &&
                 y.sizes[1] == w.sizes[0] && w.sizes[0] % convolution.groups == 0;
  for (std::size_t i = 0; i < rank; ++i) {
    const int room = x.sizes[i + 2] + 2 * convolution.pads[i] -
                     convolution.dilations[i] * (w.sizes[i + 2] - 1) - 1;
    extents = extents && room >= 0 && y.sizes[i + 2] == room / convolution.strides[i] + 1;
  }
  return require(handle.device == simulation::current_device(), "a handle's device is current") &&
         require(extents, "extents fit the convolution") &&
         require(x.type == w.type && x.type == y.type, "tensors have one type") &&
         require(all([](const Tensor& t) { return t.is_packed(false); }) ||
                     all([](const Tensor& t) { return t.is_packed(true); }),
                 "tensors are packed in one layout") &&
         require(convolution.groups == 1 || convolution.dilations == Ints(rank, 1),
                 "groups come without dilation") &&
         require(convolution.alternative_f16 == 0, "f16 keeps its precision");
}

/// Direct, then Winograd, implicit GEMM with a workspace, and one whose bits would vary.
std::vector<Solution> solutions_of(const Call& call) {
  const std::size_t workspace = call.output().elements() * sizeof(double);
  std::vector<Solution> solutions{{4, 0, 11, 1}, {3, 0, 37, 3}, {2, workspace, 107, 5}};
  if (!call.convolution.deterministic) solutions.push_back({1, workspace, 154, 5});
  // At 5x5, FFTs and Winograd's transforms fill the head of the list.
  for (std::uint64_t id = 200; call.w.sizes.back() == 5 && id < 210; ++id) {
    solutions.push_back({1, 0, id, 2 + static_cast<int>(id % 2)});
  }
  std::reverse(solutions.begin(), solutions.end());
  return solutions;
}

/// Calls `use` with the offsets in x, w and y of each product.
template <class Use>
void for_each_product(const Call& call, Use use) {
  const auto& [writes, x, w, y, convolution] = call;
  const int64_t filter_size = w.elements() / w.sizes[0];
  for (int64_t y_index = 0; y_index < y.elements(); ++y_index) {
    for (int64_t w_index = 0; w_index < filter_size; ++w_index) {
      std::array<int64_t, 3> at{};
      int64_t y_rest = y_index;
      int64_t w_rest = w_index;
      bool inside = true;
      for (std::size_t axis = x.sizes.size(); axis-- > 2;) {
        const int64_t o = std::exchange(y_rest, y_rest / y.sizes[axis]) % y.sizes[axis];
        const int64_t r = std::exchange(w_rest, w_rest / w.sizes[axis]) % w.sizes[axis];
        const int64_t i = o * convolution.strides[axis - 2] + r * convolution.dilations[axis - 2] -
                          convolution.pads[axis - 2];
        inside = inside && i >= 0 && i < x.sizes[axis];
        at = {at[0] + i * x.strides[axis], at[1] + r * w.strides[axis],
              at[2] + o * y.strides[axis]};
      }
      const int64_t n = y_rest / y.sizes[1];
      const int64_t k = y_rest % y.sizes[1];
      const int64_t c = k / (w.sizes[0] / convolution.groups) * w.sizes[1] + w_rest;
      if (!inside) continue;
      use(at[0] + n * x.strides[0] + c * x.strides[1],
          at[1] + k * w.strides[0] + w_rest * w.strides[1],
          at[2] + n * y.strides[0] + k * y.strides[1]);
    }
  }
}

template <class T>
void convolve(const Call& call, const std::array<const void*, 3>& data) {
  const auto written = static_cast<std::size_t>(call.writes);
  std::vector<double> sums(call.output().elements());
  for_each_product(call, [&](auto... offsets) {
    const std::array at{offsets...};
    double product = 1;
    for (std::size_t i = 0; i < 3; ++i) {
      if (i != written) product *= static_cast<double>(static_cast<const T*>(data[i])[at[i]]);
    }
    sums[at[written]] += product;
  });
  std::transform(sums.begin(), sums.end(), static_cast<T*>(const_cast<void*>(data[written])),
                 [](double sum) { return static_cast<T>(sum); });
}

int list(Handle* handle, const Call& call, std::size_t most, std::size_t* count, Solution* found) {
  if (!is_sound(*handle, call)) return kBadParameter;
  const std::vector<Solution> solutions = solutions_of(call);
  *count = std::min(most, solutions.size());
  std::copy_n(solutions.begin(), *count, found);
  return 0;
}

int compile(Handle* handle, const Call& call, std::uint64_t id) {
  const std::unique_lock lock(handle->in_use, std::try_to_lock);
  if (!require(lock.owns_lock(), "a handle serves one thread")) return kBadParameter;
  handle->compiled.emplace(call, id);
  return status(is_sound(*handle, call));
}

int run(Handle* handle, const Call& call, const std::array<const void*, 3>& data, void* workspace,
        std::size_t workspace_size, std::uint64_t id) {
  const std::unique_lock lock(handle->in_use, std::try_to_lock);
  const std::vector<Solution> solutions = solutions_of(call);
  const auto solution = std::find_if(solutions.begin(), solutions.end(),
                                     [&](const Solution& each) { return each.solution_id == id; });
  const auto fits = [&](const void* memory, const Tensor& tensor) {
    return simulation::is_device_memory(memory,
                                        tensor.elements() * (tensor.type == kFloat ? 4 : 2));
  };
  const bool allowed =
      require(lock.owns_lock(), "a handle serves one thread") && is_sound(*handle, call) &&
      require(solution != solutions.end(), "a solution was listed") &&
      require(handle->compiled.contains({call, id}), "a solution is compiled before it runs") &&
      require(fits(data[0], call.x) && fits(data[1], call.w) && fits(data[2], call.y),
              "tensors lie in the device's memory") &&
      require(workspace_size >= solution->workspace_size &&
                  (workspace_size == 0 || simulation::is_device_memory(workspace, workspace_size)),
              "the workspace is large enough");
  if (!allowed) return kBadParameter;

  latest_stream = handle->stream;
  if (workspace_size > 0) std::memset(workspace, 0, workspace_size);
  if (call.x.type == kFloat) convolve<float>(call, data);
  if (call.x.type == kHalf) convolve<faltung::Float16>(call, data);
  if (call.x.type == kBFloat16) convolve<faltung::BFloat16>(call, data);
  return 0;
}

Call call_of(Writes writes, const Tensor* x, const Tensor* w, const Tensor* y,
             const Convolution* convolution) {
  return {writes, read(x), read(w), read(y), read(convolution)};
}

}  // namespace

std::size_t simulation::live_miopen_descriptors() {
  const std::scoped_lock lock(mutex);
  return descriptors.size();
}

void* simulation::latest_miopen_stream() { return latest_stream; }

// NOLINTBEGIN(readability-identifier-naming, misc-use-internal-linkage)
extern "C" {

const char* miopenGetErrorString(int /*status*/) { return "a simulated error"; }

int miopenGetVersion(std::size_t* major, std::size_t* minor, std::size_t* patch) {
  std::tie(*major, *minor, *patch) = std::tuple(3, 2, 1);
  return 0;
}

int miopenCreate(Handle** handle) {
  const std::scoped_lock lock(mutex);
  const bool first = std::none_of(handles.begin(), handles.end(), [](const Handle& other) {
    return other.device == simulation::current_device();
  });
  *handle = &handles.emplace_back();
  return status(require(first, "no handle is leaked: a device has one"));
}

int miopenSetStream(Handle* handle, void* stream) {
  handle->stream = stream;
  return 0;
}

int miopenCreateTensorDescriptor(Tensor** tensor) { return create(tensor); }
int miopenDestroyTensorDescriptor(Tensor* tensor) { return destroy(tensor); }
int miopenCreateConvolutionDescriptor(Convolution** convolution) { return create(convolution); }
int miopenDestroyConvolutionDescriptor(Convolution* convolution) { return destroy(convolution); }

int miopenSetTensorDescriptor(Tensor* tensor, int type, int rank, const int* sizes,
                              const int* strides) {
  *tensor = {type, {sizes, sizes + rank}, {strides, strides + rank}};
  return status(require(type == kHalf || type == kFloat || type == kBFloat16, "a type is known") &&
                require(*std::min_element(sizes, sizes + rank) > 0, "sizes are positive"));
}

int miopenInitConvolutionNdDescriptor(Convolution* convolution, int rank, const int* pads,
                                      const int* strides, const int* dilations, int mode) {
  // This undoes any group count or attribute that was set too early.
  *convolution = {{pads, pads + rank}, {strides, strides + rank}, {dilations, dilations + rank}};
  return status(require((rank == 2 || rank == 3) && mode == 0, "it is a 2D or 3D correlation"));
}

int miopenSetConvolutionGroupCount(Convolution* convolution, int groups) {
  convolution->groups = groups;
  return 0;
}

int miopenSetConvolutionAttribute(Convolution* convolution, int attribute, int value) {
  if (attribute == 0) convolution->alternative_f16 = value;
  if (attribute == 1) convolution->deterministic = value == 1;
  return status(require(attribute == 0 || attribute == 1, "an attribute is known"));
}

int miopenConvolutionForwardGetSolution(Handle* handle, const Tensor* w, const Tensor* x,
                                        const Convolution* convolution, const Tensor* y,
                                        std::size_t most, std::size_t* count, Solution* solutions) {
  return list(handle, call_of(Writes::y, x, w, y, convolution), most, count, solutions);
}

int miopenConvolutionForwardCompileSolution(Handle* handle, const Tensor* w, const Tensor* x,
                                            const Convolution* convolution, const Tensor* y,
                                            std::uint64_t id) {
  return compile(handle, call_of(Writes::y, x, w, y, convolution), id);
}

int miopenConvolutionForwardImmediate(Handle* handle, const Tensor* w, const void* w_data,
                                      const Tensor* x, const void* x_data,
                                      const Convolution* convolution, const Tensor* y, void* y_data,
                                      void* workspace, std::size_t workspace_size,
                                      std::uint64_t id) {
  return run(handle, call_of(Writes::y, x, w, y, convolution), {x_data, w_data, y_data}, workspace,
             workspace_size, id);
}

int miopenConvolutionBackwardDataGetSolution(Handle* handle, const Tensor* y, const Tensor* w,
                                             const Convolution* convolution, const Tensor* x,
                                             std::size_t most, std::size_t* count,
                                             Solution* solutions) {
  return list(handle, call_of(Writes::x, x, w, y, convolution), most, count, solutions);
}

int miopenConvolutionBackwardDataCompileSolution(Handle* handle, const Tensor* y, const Tensor* w,
                                                 const Convolution* convolution, const Tensor* x,
                                                 std::uint64_t id) {
  return compile(handle, call_of(Writes::x, x, w, y, convolution), id);
}

int miopenConvolutionBackwardDataImmediate(Handle* handle, const Tensor* y, const void* y_data,
                                           const Tensor* w, const void* w_data,
                                           const Convolution* convolution, const Tensor* x,
                                           void* x_data, void* workspace,
                                           std::size_t workspace_size, std::uint64_t id) {
  return run(handle, call_of(Writes::x, x, w, y, convolution), {x_data, w_data, y_data}, workspace,
             workspace_size, id);
}

int miopenConvolutionBackwardWeightsGetSolution(Handle* handle, const Tensor* y, const Tensor* x,
                                                const Convolution* convolution, const Tensor* w,
                                                std::size_t most, std::size_t* count,
                                                Solution* solutions) {
  return list(handle, call_of(Writes::w, x, w, y, convolution), most, count, solutions);
}

int miopenConvolutionBackwardWeightsCompileSolution(Handle* handle, const Tensor* y,
                                                    const Tensor* x, const Convolution* convolution,
                                                    const Tensor* w, std::uint64_t id) {
  return compile(handle, call_of(Writes::w, x, w, y, convolution), id);
}

int miopenConvolutionBackwardWeightsImmediate(Handle* handle, const Tensor* y, const void* y_data,
                                              const Tensor* x, const void* x_data,
                                              const Convolution* convolution, const Tensor* w,
                                              void* w_data, void* workspace,
                                              std::size_t workspace_size, std::uint64_t id) {
  return run(handle, call_of(Writes::w, x, w, y, convolution), {x_data, w_data, y_data}, workspace,
             workspace_size, id);
}
}
// NOLINTEND(readability-identifier-naming, misc-use-internal-linkage)
