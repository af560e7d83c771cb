#include "description.hpp"

#include <map>
#include <nlohmann/json.hpp>

#include "support/text.hpp"

namespace faltung::python {

Description parse_description(std::string_view text, Device device) {
  const std::map<std::string, Operation> operations{
      {"forward", Operation::forward},
      {"backward", Operation::backward},
      {"double_backward", Operation::double_backward}};
  const std::map<std::string, DType> dtypes{
      {"f32", DType::f32}, {"f64", DType::f64}, {"bf16", DType::bf16}, {"f16", DType::f16}};
  const std::map<std::string, Search> searches{{"estimate", Search::estimate},
                                               {"measure", Search::measure},
                                               {"exhaustive", Search::exhaustive},
                                               {"background", Search::background}};
  const auto json = nlohmann::json::parse(text);
  const auto word = [&](const char* key) { return json.at(key).get<std::string>(); };

  std::vector<Padding> padding;
  for (const auto& [before, after] :
       json.at("padding").get<std::vector<std::pair<int64_t, int64_t>>>()) {
    padding.emplace_back(before, after);
  }
  Description description{
      .operation = operations.at(word("operation")),
      .options = {.stride = json.at("stride").get<Dims>(),
                  .padding = padding,
                  .dilation = json.at("dilation").get<Dims>(),
                  .groups = json.at("groups"),
                  .transposed = json.at("transposed"),
                  .output_padding = json.at("output_padding").get<Dims>()},
      .policy = {.search = searches.at(word("search")),
                 .deterministic = json.at("deterministic"),
                 .math = {.tf32 = json.value("tf32", false), .transforms = json.at("transforms")},
                 .max_workspace = json.at("max_workspace"),
                 .vendor = json.at("vendor"),
                 .solvers = word("solvers")},
      .threads = json.at("threads"),
      .summary = concat(word("operation"), ' ', word("dtype"))};
  for (const auto& each : json.at("tensors")) {
    const auto& [name, tensor] = description.tensors.emplace_back(
        each.at("name"), Tensor{.dtype = dtypes.at(word("dtype")),
                                .device = device,
                                .sizes = each.at("sizes").get<Dims>(),
                                .strides = each.at("strides").get<Dims>()});
    description.summary += concat(' ', name, '=', join(tensor.sizes, "x"));
  }
  return description;
}

}  // namespace faltung::python
