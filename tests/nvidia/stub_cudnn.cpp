// cuDNN's graph API, as far as it takes to rank engines and to tell which of them were run.
#include <cudnn_graph.h>

#include <algorithm>

#include "machine.hpp"

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
namespace {

using stub::machine;

struct Descriptor {
  cudnnBackendDescriptorType_t kind;
  bool fallback = false;
  stub::Engine engine{};  ///< Of an engine, a config or a plan.
};

Descriptor& at(const void* descriptors, std::int64_t index = 0) {
  return *static_cast<Descriptor* const*>(descriptors)[index];
}

}  // namespace

size_t cudnnGetVersion() { return machine().cudnn_version; }

const char* cudnnGetErrorString(cudnnStatus_t /*status*/) { return "the stub's error"; }

void cudnnGetLastErrorString(char* message, size_t /*size*/) { *message = '\0'; }

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = reinterpret_cast<cudnnHandle_t>(&machine());
  return static_cast<cudnnStatus_t>(machine().cudnn_create_status);
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t /*handle*/, cudaStream_t /*stream*/) {
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t kind, void** descriptor) {
  *descriptor = new Descriptor{kind};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(void* descriptor) {
  delete static_cast<Descriptor*>(descriptor);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(void* descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t /*type*/, int64_t /*count*/,
                                       const void* values) {
  Descriptor& self = *static_cast<Descriptor*>(descriptor);
  if (name == CUDNN_ATTR_ENGINEHEUR_MODE) {
    self.fallback = *static_cast<const cudnnBackendHeurMode_t*>(values) == CUDNN_HEUR_MODE_FALLBACK;
  } else if (name == CUDNN_ATTR_ENGINE_GLOBAL_INDEX) {
    self.engine = {*static_cast<const int64_t*>(values)};
  } else if (name == CUDNN_ATTR_ENGINECFG_ENGINE ||
             name == CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG) {
    self.engine = at(values).engine;
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(void* descriptor) {
  const Descriptor& self = *static_cast<Descriptor*>(descriptor);
  int status = CUDNN_STATUS_SUCCESS;
  if (self.kind == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR) status = machine().cudnn_graph_status;
  if (self.kind == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) status = self.engine.plan_status;
  return static_cast<cudnnStatus_t>(status);
}

cudnnStatus_t cudnnBackendGetAttribute(void* const descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t /*type*/, int64_t most,
                                       int64_t* count, void* values) {
  const Descriptor& self = *static_cast<Descriptor*>(descriptor);
  *count = 1;
  switch (name) {
    case CUDNN_ATTR_ENGINEHEUR_RESULTS: {
      const auto& engines = self.fallback ? machine().fallback_engines : machine().engines;
      *count = std::min<int64_t>(most, std::ssize(engines));
      for (int64_t i = 0; i < *count; ++i) at(values, i).engine = engines[i];
      break;
    }
    case CUDNN_ATTR_ENGINE_NUMERICAL_NOTE:
      *count = std::ssize(self.engine.notes);
      std::ranges::copy(self.engine.notes, static_cast<int*>(values));
      break;
    case CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE:
      *count = self.engine.compiles ? 1 : 0;
      *static_cast<int*>(values) = CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION;
      break;
    case CUDNN_ATTR_ENGINECFG_ENGINE: at(values).engine = self.engine; break;
    case CUDNN_ATTR_ENGINE_GLOBAL_INDEX: *static_cast<int64_t*>(values) = self.engine.number; break;
    case CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE: *static_cast<int64_t*>(values) = 0; break;
    default: *count = 0;
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t /*handle*/, void* plan, void* /*variant_pack*/) {
  const std::scoped_lock lock(stub::mutex());
  machine().engines_run.insert(static_cast<Descriptor*>(plan)->engine.number);
  return CUDNN_STATUS_SUCCESS;
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
