#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "faltung/export.h"

namespace faltung {

/// i32 is only for offsets and indices.
enum class DType : std::uint8_t { f32, f64, bf16, f16, i32 };

/// Bytes in one element.
constexpr int size_of(DType dtype) {
  if (dtype == DType::f64) return 8;
  return dtype == DType::f32 || dtype == DType::i32 ? 4 : 2;
}

FALTUNG_API std::string_view to_string(DType dtype);

struct Device {
  enum class Kind : std::uint8_t { cpu, cuda, hip, metal };

  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::cuda, index}; }
  /// An AMD GPU. Only with FALTUNG_AMD=1 in the environment.
  static constexpr Device hip(int index = 0) { return {Kind::hip, index}; }
  /// An Apple GPU. Only faltung's drop-in for PyTorch can reach one.
  static constexpr Device metal() { return {Kind::metal, 0}; }
  bool operator==(const Device&) const = default;
};

/// "cpu", "cuda:0", "hip:0" or "metal".
FALTUNG_API std::string to_string(Device device);

/// Sizes or strides, in elements.
using Dims = std::vector<std::int64_t>;

/// The two dense layouts that have a name. Any other is given by its strides.
enum class Channels : std::uint8_t { first, last };

/// The strides of a dense tensor of these sizes.
FALTUNG_API Dims dense_strides(const Dims& sizes, Channels channels = Channels::first);

/// A view of memory that the caller owns.
///
/// The logical order is always batch, channel, then one to three spatial axes; a layout is just
/// strides, which may be zero or negative. A bias has one axis. A default Tensor is "not given".
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::f32;
  Device device;
  Dims sizes;
  Dims strides;

  /// A dense view of floats or doubles in host memory.
  template <class T>
    requires std::same_as<T, float> || std::same_as<T, double>
  static Tensor view(const T* data, Dims sizes, Channels channels = Channels::first) {
    Dims strides = dense_strides(sizes, channels);
    return {const_cast<T*>(data), std::same_as<T, float> ? DType::f32 : DType::f64, Device::cpu(),
            std::move(sizes), std::move(strides)};
  }

  [[nodiscard]] bool given() const { return data != nullptr || !sizes.empty(); }
};

}  // namespace faltung
