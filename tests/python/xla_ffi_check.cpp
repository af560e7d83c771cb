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

static_assert(offsetof(Extension, type) ==
              offsetof(XLA_FFI_Metadata_Extension, extension_base.type));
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
SAME(GetStream, Stream_Get_Args, ctx);
SAME(GetStream, Stream_Get_Args, stream);
SAME(GetDeviceOrdinal, DeviceOrdinal_Get_Args, ctx);
SAME(GetDeviceOrdinal, DeviceOrdinal_Get_Args, device_ordinal);
SAME(Allocate, DeviceMemory_Allocate_Args, ctx);
SAME(Allocate, DeviceMemory_Allocate_Args, size);
SAME(Allocate, DeviceMemory_Allocate_Args, alignment);
SAME(Allocate, DeviceMemory_Allocate_Args, data);
SAME(Free, DeviceMemory_Free_Args, ctx);
SAME(Free, DeviceMemory_Free_Args, size);
SAME(Free, DeviceMemory_Free_Args, data);
SAME_AS(Api, create_error, Api, XLA_FFI_Error_Create);
SAME_AS(Api, destroy_error, Api, XLA_FFI_Error_Destroy);
SAME_AS(Api, schedule, Api, XLA_FFI_ThreadPool_Schedule);
SAME_AS(Api, get_stream, Api, XLA_FFI_Stream_Get);
SAME_AS(Api, allocate, Api, XLA_FFI_DeviceMemory_Allocate);
SAME_AS(Api, free, Api, XLA_FFI_DeviceMemory_Free);
SAME_AS(Api, get_device_ordinal, Api, XLA_FFI_DeviceOrdinal_Get);
SAME(CallFrame, CallFrame, api);
SAME(CallFrame, CallFrame, ctx);
SAME(CallFrame, CallFrame, args);
SAME(CallFrame, CallFrame, rets);
SAME(CallFrame, CallFrame, attrs);

}  // namespace faltung::python::xla
