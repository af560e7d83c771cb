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

struct Api {
  Header<Api> header;
  Version api_version;
  const void* internal_api;
  Error* (*create_error)(CreateError*);
  void* get_message;
  void (*destroy_error)(DestroyError*);
  void* unused[8];
  Error* (*schedule)(Schedule*);
};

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
