// What faltung uses of XLA's stable C interface for custom calls, xla/ffi/api/c_api.h.
//
// It is declared here because a handler is refused by any XLA older than its header, so the build
// must not take whichever jaxlib is newest. tests/python/xla_ffi_check.cpp holds it to the header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace faltung::python::xla {

inline constexpr int kMajorVersion = 0;
inline constexpr int kMinorVersion = 1;
inline constexpr int kMetadataExtension = 1;
inline constexpr int kInternalError = 13;
/// XLA refuses to promise more for device memory.
inline constexpr std::size_t kMaxAlignment = 16;

struct Error;
struct ExecutionContext;

struct Extension {
  std::size_t struct_size;
  int type;
  Extension* next;
};

/// How nearly every struct begins.
template <class Struct>
struct Header {
  std::size_t struct_size = sizeof(Struct);
  Extension* extension_start = nullptr;
};

struct Version {
  Header<Version> header;
  int major_version;
  int minor_version;
};

struct Metadata {
  std::size_t struct_size;
  Version api_version;
  std::uint32_t traits;
};

struct MetadataExtension {
  Extension extension_base;
  Metadata* metadata;
};

struct Buffer {
  Header<Buffer> header;
  int dtype;
  void* data;
};

struct ByteSpan {
  const char* ptr;
  std::size_t len;
};

/// A call's arguments, or its results.
struct Buffers {
  Header<Buffers> header;
  std::int64_t size;
  int* types;
  Buffer** args;
};

struct StringAttributes {
  Header<StringAttributes> header;
  std::int64_t size;
  int* types;
  ByteSpan** names;
  ByteSpan** attrs;
};

struct CreateError {
  Header<CreateError> header;
  const char* message;
  int errc;
};

struct Schedule {
  Header<Schedule> header;
  ExecutionContext* ctx;
  void (*task)(void*);
  void* data;
};

struct DestroyError {
  Header<DestroyError> header;
  Error* error;
};

struct GetStream {
  Header<GetStream> header;
  ExecutionContext* ctx;
  void* stream;
};

struct GetDeviceOrdinal {
  Header<GetDeviceOrdinal> header;
  ExecutionContext* ctx;
  std::int32_t device_ordinal;
};

struct Allocate {
  Header<Allocate> header;
  ExecutionContext* ctx;
  std::size_t size;
  std::size_t alignment;
  void* data;
};

struct Free {
  Header<Free> header;
  ExecutionContext* ctx;
  std::size_t size;
  void* data;
};

struct Api {
  Header<Api> header;
  Version api_version;
  const void* internal_api;
  Error* (*create_error)(CreateError*);
  void* get_message;
  void (*destroy_error)(DestroyError*);
  void* register_handler;
  Error* (*get_stream)(GetStream*);
  void* types_and_state[4];
  Error* (*allocate)(Allocate*);
  Error* (*free)(Free*);
  Error* (*schedule)(Schedule*);
  void* futures_and_more[5];
  Error* (*get_device_ordinal)(GetDeviceOrdinal*);
};

/// Takes what one of the Api's functions has returned, and frees it if it is an error.
inline bool has_failed(const Api& api, Error* error) {
  DestroyError destroy{.error = error};
  if (error != nullptr) api.destroy_error(&destroy);
  return error != nullptr;
}

struct CallFrame {
  Header<CallFrame> header;
  const Api* api;
  ExecutionContext* ctx;
  int stage;
  Buffers args;
  Buffers rets;
  StringAttributes attrs;
};

}  // namespace faltung::python::xla
