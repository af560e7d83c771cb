#include "api/arguments.hpp"

#include <algorithm>
#include <vector>

#include "api/overlap.hpp"
#include "problem/limits.hpp"
#include "support/text.hpp"

namespace faltung {
namespace {

void check_well_formed(Argument argument) {
  const auto& [data, dtype, device, sizes, strides] = *argument.tensor;
  if (sizes.empty() || sizes.size() > 5) reject(argument.name, "1 to 5 axes", sizes.size());
  if (strides.size() != sizes.size()) {
    reject(argument.name, concat(sizes.size(), " strides, one for each size"), bracketed(strides));
  }
  if (*std::min_element(sizes.begin(), sizes.end()) < 0) {
    reject(argument.name, "sizes of at least 0", bracketed(sizes));
  }
  check_addressable(argument.name, sizes, strides, dtype);
}

void check_same_device(Argument argument, Argument first) {
  if (argument->device == first->device) return;
  reject(argument.name, concat("device ", to_string(first->device), ", as ", first.name, " has"),
         to_string(argument->device));
}

void check_alike(Argument argument, Argument first) {
  if (argument->dtype == DType::i32) reject(argument.name, "f32, f64, bf16 or f16", "i32");
  if (argument->dtype != first->dtype) {
    reject(argument.name, concat("dtype ", to_string(first->dtype), ", as ", first.name, " has"),
           to_string(argument->dtype));
  }
  check_same_device(argument, first);
}

}  // namespace

void check_tensors(std::initializer_list<Argument> inputs,
                   std::initializer_list<Argument> outputs) {
  std::vector<Argument> all(inputs);
  all.insert(all.end(), outputs);
  std::erase_if(all, [](Argument argument) { return !argument.given(); });
  for (const Argument argument : all) {
    check_well_formed(argument);
    check_alike(argument, all.front());
  }

  for (const Argument output : outputs) {
    if (!output.given() || !has_elements(*output.tensor)) continue;
    if (overlaps_itself(*output.tensor)) {
      reject(
          output.name, "an output whose elements do not overlap",
          concat("sizes ", bracketed(output->sizes), " with strides ", bracketed(output->strides)));
    }
    for (const Argument other : all) require_apart(output, output->data, other, other->data);
  }
}

void check_integers(Argument argument, Argument like) {
  if (!argument.given()) return;
  check_well_formed(argument);
  if (argument->dtype != DType::i32) reject(argument.name, "dtype i32", to_string(argument->dtype));
  if (argument->sizes.size() != 1) reject(argument.name, "one axis", bracketed(argument->sizes));
  if (argument->sizes[0] > 1 && argument->strides[0] != 1) {
    reject(argument.name, "adjacent elements", concat("a stride of ", argument->strides[0]));
  }
  check_same_device(argument, like);
}

void require_apart(Argument output, const void* output_data, Argument other,
                   const void* other_data) {
  if (other.name != output.name && output_data != nullptr && other_data != nullptr &&
      has_elements(*output.tensor) && has_elements(*other.tensor) &&
      overlap(*output.tensor, output_data, *other.tensor, other_data)) {
    reject(output.name, "an output with memory of its own",
           concat("one that overlaps ", other.name));
  }
}

void require(Argument argument, std::string_view purpose) {
  if (argument.given()) return;
  reject(argument.name, purpose.empty() ? "a tensor" : concat("a tensor, to compute ", purpose),
         "none");
}

void require_kind(Argument argument, DType dtype, Device device) {
  if (argument->dtype == dtype && argument->device == device) return;
  reject(argument.name, concat(to_string(dtype), " on ", to_string(device)),
         concat(to_string(argument->dtype), " on ", to_string(argument->device)));
}

void require_sizes(std::initializer_list<Argument> arguments, const Dims& sizes) {
  for (const Argument argument : arguments) {
    if (argument.given() && argument->sizes != sizes) {
      reject(argument.name, concat("sizes ", bracketed(sizes)), bracketed(argument->sizes));
    }
  }
}

}  // namespace faltung
