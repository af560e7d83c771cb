// One pass of a norm on a framework's tensors, as Call is one of a convolution.
#pragma once

#include <optional>
#include <span>

#include "api/call.hpp"
#include "backends/backend.hpp"

namespace faltung {

/// What defines a norm beside its tensors.
struct NormOptions {
  bool backward = false;
  Statistics statistics = Statistics::none;
  int64_t group_size = 1;
  Activation activation;
};

/// It is immutable, and runs on any addresses whose outputs overlap nothing.
class NormCall {
 public:
  /// The tensors bear the names of NormOperand, or none if they are to be passed over. Those like x
  /// have two to five axes, and each sample's statistics two. Any that is not dense in x's order,
  /// or not aligned, goes through the workspace.
  ///
  /// Gives nothing while Search::background compiles its kernels. Throws ArgumentError, or
  /// UnsupportedError if the policy does not allow its workspace.
  static std::optional<NormCall> make(const NamedTensors& tensors, const NormOptions& options,
                                      const Policy& policy, const Context& context);

  [[nodiscard]] const Norm& norm() const { return norm_; }
  [[nodiscard]] const std::string& recipe() const { return recipe_; }
  [[nodiscard]] std::size_t workspace_size() const { return workspace_size_; }

  void run(Call::Addresses addresses, double momentum, double eps, std::span<std::byte> workspace,
           const Context& context) const;

 private:
  /// An operand's copy in the workspace. A function is empty if nothing goes that way.
  struct Staged {
    NormOperand operand;
    std::size_t offset;
    CopyFunction copy_in;
    CopyFunction copy_out;
  };

  NormCall() = default;

  Norm norm_;
  std::string recipe_;
  std::vector<std::optional<NormOperand>> roles_;  // For each tensor.
  std::vector<Staged> staged_;
  NormFunction run_;
  std::size_t workspace_size_ = 0;
};

}  // namespace faltung
