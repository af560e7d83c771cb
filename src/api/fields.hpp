// The tensors of each operation, by the names that conv.hpp has for them.
#pragma once

#include <array>
#include <string_view>

#include "faltung/conv.hpp"

namespace faltung {

template <class Tensors>
struct Field {
  std::string_view name;
  Tensor Tensors::* member;
};

template <class Tensors>
inline constexpr std::array<Field<Tensors>, 0> kFields;

template <>
inline constexpr auto kFields<ConvTensors> =
    std::to_array<Field<ConvTensors>>({{"x", &ConvTensors::x},
                                       {"w", &ConvTensors::w},
                                       {"bias", &ConvTensors::bias},
                                       {"y", &ConvTensors::y},
                                       {"residual", &ConvTensors::residual},
                                       {"segments", &ConvTensors::segments},
                                       {"history", &ConvTensors::history},
                                       {"next_history", &ConvTensors::next_history},
                                       {"moments", &ConvTensors::moments},
                                       {"affine", &ConvTensors::affine}});

template <>
inline constexpr auto kFields<BackwardTensors> =
    std::to_array<Field<BackwardTensors>>({{"x", &BackwardTensors::x},
                                           {"w", &BackwardTensors::w},
                                           {"dy", &BackwardTensors::dy},
                                           {"dx", &BackwardTensors::dx},
                                           {"dw", &BackwardTensors::dw},
                                           {"db", &BackwardTensors::db},
                                           {"bias", &BackwardTensors::bias},
                                           {"segments", &BackwardTensors::segments},
                                           {"history", &BackwardTensors::history},
                                           {"dhistory", &BackwardTensors::dhistory},
                                           {"affine", &BackwardTensors::affine},
                                           {"daffine", &BackwardTensors::daffine}});

template <>
inline constexpr auto kFields<DoubleBackwardTensors> =
    std::to_array<Field<DoubleBackwardTensors>>({{"x", &DoubleBackwardTensors::x},
                                                 {"w", &DoubleBackwardTensors::w},
                                                 {"dy", &DoubleBackwardTensors::dy},
                                                 {"ddx", &DoubleBackwardTensors::ddx},
                                                 {"ddw", &DoubleBackwardTensors::ddw},
                                                 {"ddb", &DoubleBackwardTensors::ddb},
                                                 {"ddy", &DoubleBackwardTensors::ddy},
                                                 {"dx", &DoubleBackwardTensors::dx},
                                                 {"dw", &DoubleBackwardTensors::dw}});

}  // namespace faltung
