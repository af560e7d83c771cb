// Any call is either refused, or comes to passes that stay within the tensors that it was given.
// Nothing is run, so the addresses need not be real.
#include <fuzzer/FuzzedDataProvider.h>

#include "api/geometry.hpp"
#include "faltung/conv.hpp"
#include "fuzzer.hpp"
#include "problem/shape.hpp"

namespace faltung::testing {
namespace {

/// Makes calls that are sound until the input's bytes spoil them, since random ones never would be.
class Caller {
 public:
  explicit Caller(std::string_view bytes)
      : data_(reinterpret_cast<const std::uint8_t*>(bytes.data()), bytes.size()) {}

  std::vector<Step> lower_a_call() {
    const int64_t groups = number(1);
    const ConvOptions options{
        .stride = per_axis<int64_t>([&] { return number(1); }),
        .padding = per_axis<Padding>([&] { return padding(); }),
        .dilation = per_axis<int64_t>([&] { return number(1); }),
        .groups = groups,
        .transposed = data_.ConsumeBool(),
        .output_padding = per_axis<int64_t>([&] { return number(0); }),
        .accumulate = data_.ConsumeBool(),
        .padding_mode = per_axis<PaddingMode>([&] { return static_cast<PaddingMode>(number(0)); }),
        .activation = rarely() ? Activation::Kind::silu : Activation::Kind::none};
    Dims x{number(2), number(groups)};
    Dims w{number(groups), number(1)};
    for (int axis = 0; axis < rank_; ++axis) {
      x.push_back(number(9));
      w.push_back(number(3));
    }
    const Dims y = resolve_geometry({"x", x}, {"w", w}, options).output_sizes;
    const Dims b{y[1]};
    const int operation = data_.ConsumeIntegralInRange(0, 4);
    if (operation > 2) {
      Dims history = x;
      history[2] = number(2);
      const Tensor segments = data_.ConsumeBool() ? Tensor() : like({number(3)}, DType::i32);
      return operation == 3
                 ? lower(ConvTensors{like(x),
                                     like(w),
                                     like(b),
                                     like(y),
                                     {},
                                     segments,
                                     like(history),
                                     like(history)},
                         options)
                 : lower(BackwardTensors{like(x), like(w), like(y), like(x), like(w), like(b),
                                         like(b), segments, like(history), like(history)},
                         options);
    }
    switch (operation) {
      case 0: return lower(ConvTensors{like(x), like(w), like(b), like(y)}, options);
      case 1:
        return lower(BackwardTensors{like(x), like(w), like(y), like(x), like(w), like(b)},
                     options);
      default:
        return lower(DoubleBackwardTensors{like(x), like(w), like(y), like(x), like(w), like(b),
                                           like(y), like(x), like(w)},
                     options);
    }
  }

  /// Whether some tensor of the call starts here, and reaches as far either way as this view.
  [[nodiscard]] bool holds(const void* data, const View& shape) const {
    return std::any_of(given_.begin(), given_.end(), [&](const Tensor& tensor) {
      if (tensor.data != data || tensor.sizes.size() > shape.sizes.size()) return false;
      View whole{{1, 1, 1, 1, 1}};
      std::copy(tensor.sizes.begin(), tensor.sizes.end(), whole.sizes.begin());
      std::copy(tensor.strides.begin(), tensor.strides.end(), whole.strides.begin());
      return whole.elements() == shape.elements() && whole.min_offset() == shape.min_offset() &&
             whole.max_offset() == shape.max_offset();
    });
  }

 private:
  bool rarely() { return data_.ConsumeIntegral<std::uint8_t>() > 240; }

  int64_t number(int64_t usual) {
    const auto kind = data_.ConsumeIntegral<std::uint8_t>();
    if (kind < 160) return usual;
    if (kind < 224) return data_.ConsumeIntegralInRange(-1, 12);
    if (kind < 240) return (int64_t{1} << data_.ConsumeIntegralInRange(0, 62)) - kind % 2;
    return data_.ConsumeIntegral<int64_t>();
  }

  Padding padding() {
    if (rarely()) return data_.PickValueInArray<const char*>({"same", "causal", "valid"});
    return {number(0), number(0)};
  }

  template <class T>
  std::vector<T> per_axis(const auto& draw) {
    std::vector<T> values;
    for (int i = rarely() ? data_.ConsumeIntegralInRange(0, 4) : rank_; i > 0; --i) {
      values.push_back(draw());
    }
    return values;
  }

  Tensor like(Dims sizes, std::optional<DType> dtype = {}) {
    if (rarely()) return {};
    if (rarely()) sizes.resize(data_.ConsumeIntegralInRange(0, 6), 1);
    Tensor tensor{
        .dtype = rarely() ? DType::f64 : dtype.value_or(dtype_), .sizes = sizes, .strides = sizes};
    std::uint64_t dense = 1;
    for (std::size_t i = sizes.size(); i-- > 0; dense *= static_cast<std::uint64_t>(sizes[i])) {
      if (rarely()) tensor.sizes[i] = number(0);
      tensor.strides[i] = number(static_cast<int64_t>(dense));
    }
    tensor.data = reinterpret_cast<void*>(number((std::ssize(given_) + 1) << 40));
    return given_.emplace_back(tensor);
  }

  FuzzedDataProvider data_;
  int rank_ = data_.ConsumeIntegralInRange(1, 3);
  DType dtype_ = data_.PickValueInArray({DType::f32, DType::f64, DType::bf16, DType::f16});
  std::vector<Tensor> given_;
};

}  // namespace

void fuzz(std::string_view bytes) {
  Caller caller(bytes);
  std::vector<Step> steps;
  try {
    steps = caller.lower_a_call();
  } catch (const ArgumentError&) {
    return;
  }
  for (const auto& [problem, operands, names] : steps) {
    require(parse_problem(to_string(problem)) == problem);
    for (const Operand operand : kOperands) {
      const View shape = view(problem, operand);
      require(shape.elements() == 0 || caller.holds(member(operands, operand), shape));
    }
  }
}

}  // namespace faltung::testing
