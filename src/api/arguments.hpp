// The checks on a call's tensors that do not depend on what is computed.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "faltung/tensor.hpp"

namespace faltung {

/// One of a call's tensors, and its name.
struct Argument {
  std::string_view name;
  const Tensor* tensor = nullptr;

  [[nodiscard]] bool given() const { return tensor != nullptr && tensor->given(); }
  const Tensor* operator->() const { return tensor; }
};

inline bool has_elements(const Tensor& tensor) { return std::ranges::count(tensor.sizes, 0) == 0; }

/// Throws ArgumentError unless the given tensors are well formed, share a dtype and a device, and
/// no output shares memory with itself or with any other tensor. A tensor needs no address.
void check_tensors(std::initializer_list<Argument> inputs, std::initializer_list<Argument> outputs);

/// Throws ArgumentError unless it is a vector of adjacent i32 on `like`'s device, or is not given.
void check_integers(Argument argument, Argument like);

/// Throws ArgumentError if two of a call's tensors share an element at these addresses.
void require_apart(Argument output, const void* output_data, Argument other,
                   const void* other_data);

/// Throws ArgumentError if `argument` is not given.
void require(Argument argument, std::string_view purpose = {});

/// Throws ArgumentError if one of these is given with other sizes.
void require_sizes(std::initializer_list<Argument> arguments, const Dims& sizes);

/// For a tensor whose dtype may differ from the others'.
void require_kind(Argument argument, DType dtype, Device device);

}  // namespace faltung
