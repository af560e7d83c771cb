#include "backends/gpu/cudnn/api.hpp"

#include <algorithm>
#include <array>

#include "core/text.hpp"

namespace faltung::gpu::cudnn {
namespace {

/// Each call returns a status, and zero is success.
struct Api {
  Library library{"libcudnn.so.9"};

  std::size_t (*version)() = library["cudnnGetVersion"];
  int (*create_handle)(void**) = library["cudnnCreate"];
  int (*set_stream)(void* handle, void* stream) = library["cudnnSetStream"];
  const char* (*error_string)(int) = library["cudnnGetErrorString"];
  void (*last_error)(char*, std::size_t) = library["cudnnGetLastErrorString"];
  int (*create)(Kind, void**) = library["cudnnBackendCreateDescriptor"];
  int (*destroy)(void*) = library["cudnnBackendDestroyDescriptor"];
  int (*finalize)(void*) = library["cudnnBackendFinalize"];
  int (*set)(void*, Attribute, Type, int64_t count,
             const void*) = library["cudnnBackendSetAttribute"];
  int (*get)(void*, Attribute, Type, int64_t most, int64_t* count,
             void*) = library["cudnnBackendGetAttribute"];
  int (*execute)(void* handle, void* plan, void* variant_pack) = library["cudnnBackendExecute"];
};

const Api& api() {
  static const Api* const loaded = new Api();
  return *loaded;
}

void check(int status, std::string_view action) {
  if (status == 0) return;
  std::array<char, 512> detail{};
  api().last_error(detail.data(), detail.size());
  throw Error(concat("cuDNN could not ", action, ": ", api().error_string(status), ' ',
                     split(detail.data(), '\n').front()));
}

void* create_handle() {
  void* handle = nullptr;
  check(api().create_handle(&handle), "start");
  return handle;
}

}  // namespace

std::string version() {
  const std::size_t number = api().version();
  return concat("cuDNN ", number / 10000, '.', number / 100 % 100, '.', number % 100);
}

Descriptor::Descriptor(Kind kind) {
  void* raw = nullptr;
  check(api().create(kind, &raw), "create a descriptor");
  raw_.reset(raw, api().destroy);
}

Descriptor& Descriptor::set_values(Attribute attribute, Type type, int64_t count,
                                   const void* values) {
  check(api().set(raw(), attribute, type, count, values), "set an attribute");
  return *this;
}

Descriptor& Descriptor::set(Attribute attribute, std::span<const int64_t> values) {
  return set_values(attribute, Type::int64, std::ssize(values), values.data());
}

Descriptor& Descriptor::set(Attribute attribute, const Descriptor& part) {
  return set(attribute, std::span(&part, 1));
}

Descriptor& Descriptor::set(Attribute attribute, std::span<const Descriptor> parts) {
  std::vector<void*> raws;
  for (const Descriptor& part : parts) {
    parts_.push_back(std::make_shared<const Descriptor>(part));
    raws.push_back(part.raw());
  }
  return set_values(attribute, Type::descriptor, std::ssize(raws), static_cast<void*>(raws.data()));
}

// NOLINTNEXTLINE(readability-make-member-function-const): it changes the descriptor.
bool Descriptor::try_finalize() { return api().finalize(raw()) == 0; }

Descriptor& Descriptor::finalize() {
  check(api().finalize(raw()), "accept the problem");
  return *this;
}

int64_t Descriptor::get_values(Attribute attribute, Type type, int64_t most, void* values) const {
  int64_t count = 0;
  check(api().get(raw(), attribute, type, most, &count, values), "get an attribute");
  return std::min(count, most);
}

std::vector<Descriptor> Descriptor::get(Attribute attribute, Kind kind, int most) const {
  const auto self = std::make_shared<const Descriptor>(*this);
  std::vector<Descriptor> results;
  std::vector<void*> raws;
  for (int i = 0; i < most; ++i) {
    raws.push_back(results.emplace_back(kind).raw());
    results.back().parts_.push_back(self);
  }
  const int64_t count =
      get_values(attribute, Type::descriptor, most, static_cast<void*>(raws.data()));
  results.erase(results.begin() + count, results.end());
  return results;
}

Lease::Lease(const Gpu& gpu) : vendor::Lease(gpu, create_handle) {}

void Lease::execute(const Descriptor& plan, const Descriptor& variant_pack, void* stream) const {
  check(api().set_stream(handle(), stream), "take the stream");
  check(api().execute(handle(), plan.raw(), variant_pack.raw()), "run");
}

}  // namespace faltung::gpu::cudnn
