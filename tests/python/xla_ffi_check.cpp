// Holds faltung's declarations of XLA's interface to jaxlib's header. test_jax.py compiles it.
#include <xla/ffi/api/c_api.h>

#include "../../python/binding/jax/xla_ffi.hpp"

namespace faltung::python::xla {

#define SAME_AS(Ours, ours, Theirs, theirs)                                   \
  static_assert(offsetof(Ours, ours) == offsetof(XLA_FFI_##Theirs, theirs) && \
                sizeof(Ours::ours) == sizeof(XLA_FFI_##Theirs::theirs))
#define SAME(Ours, Theirs, field) SAME_AS(Ours, field, Theirs, field)

static_assert(kMajorVersion == XLA_FFI_API_MAJOR && kMinorVersion <= XLA_FFI_API_MINOR);
static_assert(kMetadataExtension == XLA_FFI_Extension_Metadata);
static_assert(kInternalError == XLA_FFI_Error_Code_INTERNAL);

SAME(Extension, Extension_Base, type);
SAME(Version, Api_Version, major_version);
SAME(Version, Api_Version, minor_version);
SAME(Metadata, Metadata, api_version);
SAME(Metadata, Metadata, traits);
SAME(MetadataExtension, Metadata_Extension, metadata);
SAME(Buffer, Buffer, data);
SAME(ByteSpan, ByteSpan, len);
SAME(Buffers, Args, size);
SAME(Buffers, Args, args);
SAME_AS(Buffers, args, Rets, rets);
SAME(StringAttributes, Attrs, attrs);
SAME(CreateError, Error_Create_Args, message);
SAME(CreateError, Error_Create_Args, errc);
SAME(DestroyError, Error_Destroy_Args, error);
SAME(Schedule, ThreadPool_Schedule_Args, ctx);
SAME(Schedule, ThreadPool_Schedule_Args, task);
SAME(Schedule, ThreadPool_Schedule_Args, data);
SAME_AS(Api, create_error, Api, XLA_FFI_Error_Create);
SAME_AS(Api, destroy_error, Api, XLA_FFI_Error_Destroy);
SAME_AS(Api, schedule, Api, XLA_FFI_ThreadPool_Schedule);
SAME(CallFrame, CallFrame, api);
SAME(CallFrame, CallFrame, ctx);
SAME(CallFrame, CallFrame, args);
SAME(CallFrame, CallFrame, rets);
SAME(CallFrame, CallFrame, attrs);

}  // namespace faltung::python::xla
