#include "faltung/tensor.hpp"

#include "support/integers.hpp"
#include "support/text.hpp"

namespace faltung {

std::string_view to_string(DType dtype) {
  switch (dtype) {
    case DType::f32: return "f32";
    case DType::f64: return "f64";
    case DType::bf16: return "bf16";
    case DType::f16: return "f16";
    case DType::i32: return "i32";
  }
  return "an unknown dtype";
}

std::string to_string(Device device) {
  if (device.kind == Device::Kind::cpu) return "cpu";
  if (device.kind == Device::Kind::metal) return "metal";
  return concat(device.kind == Device::Kind::cuda ? "cuda:" : "hip:", device.index);
}

Dims dense_strides(const Dims& sizes, Channels channels) {
  Dims strides(sizes.size());
  Checked next = 1;
  const auto place = [&](std::size_t axis) {
    const auto stride = next.value();
    if (!stride) reject("sizes", "fewer than 2^60 elements", bracketed(sizes));
    strides[axis] = *stride;
    next = next * std::max<int64_t>(sizes[axis], 1);
  };
  const bool last = channels == Channels::last && sizes.size() > 2;
  if (last) place(1);
  for (std::size_t axis = sizes.size(); axis-- > 0;) {
    if (!last || axis != 1) place(axis);
  }
  return strides;
}

}  // namespace faltung
