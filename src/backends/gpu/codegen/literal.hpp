// Writing a kernel's configuration as C++, to be a template argument in the compiled source.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "backends/gpu/device/arguments.hpp"
#include "backends/gpu/device/pipeline.hpp"
#include "problem/activation.hpp"
#include "support/text.hpp"

/// Defines `literal` for a struct, given all its fields in order. The structured binding fails to
/// compile here if a field is missing, and the kernel fails to compile if a name is wrong.
#define FALTUNG_LITERAL(Type, ...)                       \
  /* NOLINTNEXTLINE(misc-use-internal-linkage) */        \
  inline std::string literal(const Type& value) {        \
    const auto& [__VA_ARGS__] = value;                   \
    return designated(#Type, #__VA_ARGS__, __VA_ARGS__); \
  }

namespace faltung::gpu::kernels {

inline std::string literal(int value) { return std::to_string(value); }
inline std::string literal(bool value) { return value ? "true" : "false"; }
inline std::string literal(ActivationKind kind) {
  return concat("ActivationKind::", to_string(static_cast<Activation::Kind>(kind)));
}

inline std::string literal(Border border) {
  return concat("Border{", static_cast<int>(border), '}');
}

template <class T, std::size_t kCount>
std::string literal(const T (&values)[kCount]) {
  std::vector<std::string> each;
  for (const T& value : values) each.push_back(literal(value));
  return concat('{', join(each, ", "), '}');
}

/// Such as "Staging{.cut = 1, .target = true}", from the names "cut, target".
template <class... Fields>
std::string designated(std::string_view type, std::string names, const Fields&... fields) {
  std::erase(names, ' ');
  std::vector<std::string> each;
  const std::vector<std::string_view> name = split(names, ',');
  (each.push_back(concat('.', name.at(each.size()), " = ", literal(fields))), ...);
  return concat(type, '{', join(each, ", "), '}');
}

FALTUNG_LITERAL(BorderAxis, kind, before, after)
FALTUNG_LITERAL(Fusion, activation, residual, moments, prologue, affine, primal, borders)
FALTUNG_LITERAL(PipelineConfig, wgmma, consumers, ping_pong, producers, matrices, steps_at_once,
                held_words, consumer_registers, producer_registers, stages, resident_k_tiles)

}  // namespace faltung::gpu::kernels
