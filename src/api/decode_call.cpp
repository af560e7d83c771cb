#include "api/decode_call.hpp"

#include <algorithm>
#include <map>

#include "api/arguments.hpp"
#include "planner/verify/decode_check.hpp"
#include "support/text.hpp"

namespace faltung {
namespace {

Decode::Strides strides_of(Argument tensor) {
  return {tensor->strides[0], tensor->strides[1],
          tensor->sizes.size() > 2 ? tensor->strides[2] : 0};
}

}  // namespace

DecodeCall::DecodeCall(const NamedTensors& tensors, bool silu, const Context& context) {
  const std::map<std::string_view, void* DecodePointers::*> roles{
      {"x", &DecodePointers::x},
      {"weight", &DecodePointers::w},
      {"bias", &DecodePointers::bias},
      {"conv_state", &DecodePointers::state},
      {"cache_seqlens", &DecodePointers::counts},
      {"conv_state_indices", &DecodePointers::rows},
      {"y", &DecodePointers::y}};
  std::map<std::string_view, Argument> given;
  for (const auto& [name, tensor] : tensors) {
    roles_.push_back(roles.at(name));
    given[name] = {name, &tensor};
    if (alignment_of(tensor.data) < size_of(tensor.dtype))
      reject(name, "an address that is aligned to its elements", tensor.data);
  }
  const Argument x = given.at("x");
  const Argument w = given.at("weight");
  const Argument state = given.at("conv_state");
  const Argument y = given.at("y");
  const Argument bias = given["bias"];
  const Argument rows = given["conv_state_indices"];
  check_tensors({x, w, bias}, {state, y});

  if (x->sizes.size() != 2 && x->sizes.size() != 3) reject("x", "2 or 3 axes", bracketed(x->sizes));
  const int64_t batch = x->sizes[0];
  const int64_t channels = x->sizes[1];
  if (w->sizes.size() != 2 || w->sizes[0] != channels || w->sizes[1] < 1) {
    reject("weight", concat("sizes [", channels, ", taps]"), bracketed(w->sizes));
  }
  const int64_t taps = w->sizes[1];
  if (state->sizes.size() != 3 || state->sizes[2] < taps - 1) {
    reject("conv_state", concat("3 axes, with at least ", taps - 1, " positions"),
           bracketed(state->sizes));
  }
  require_sizes({state}, {rows.given() ? state->sizes[0] : batch, channels, state->sizes[2]});
  require_sizes({bias}, {channels});
  for (const Argument integers : {given["cache_seqlens"], rows}) {
    check_integers(integers, x);
    require_sizes({integers}, {batch});
  }

  decode_ = {.batch = batch,
             .channels = channels,
             .length = x->sizes.size() > 2 ? x->sizes[2] : 1,
             .taps = taps,
             .state_rows = state->sizes[0],
             .state_length = state->sizes[2],
             .x = strides_of(x),
             .w = {0, w->strides[0], w->strides[1]},
             .state = strides_of(state),
             .y = strides_of(y),
             .bias_stride = bias.given() ? bias->strides[0] : 0,
             .silu = silu};
  device_ = x->device;
  check_decoding_kernel(x->dtype, device_, context);
  run_ = backend_of(device_).build_decode(decode_, x->dtype);
}

void DecodeCall::run(Call::Addresses addresses, const Context& context) const {
  DecodePointers pointers{};
  for (std::size_t i = 0; i < roles_.size(); ++i) pointers.*roles_[i] = addresses[i];
  if (pointers.rows != nullptr && device_ == Device::cpu()) {
    const int highest =
        std::ranges::max(std::span(static_cast<const int*>(pointers.rows), decode_.batch));
    if (highest >= decode_.state_rows) {
      reject("conv_state_indices",
             concat("indices below conv_state's ", decode_.state_rows, " rows"), highest);
    }
  }
  run_(pointers, context);
}

}  // namespace faltung
