file(GLOB vector_sources CONFIGURE_DEPENDS simd/*.cpp families/*/kernel.cpp)
target_link_libraries(faltung_backends PRIVATE hwy::hwy OpenMP::OpenMP_CXX)

# The kernels size their tiles at compile time, which rules out scalable vectors. Highway's other
# targets add nothing that they use.
set_source_files_properties(${vector_sources} TARGET_DIRECTORY faltung_backends
  PROPERTIES COMPILE_DEFINITIONS
  "HWY_DISABLED_TARGETS=(~(HWY_AVX3|HWY_AVX2|HWY_SSE4|HWY_NEON|HWY_EMU128|HWY_SCALAR))")

# A wheel goes without: it would have to bundle the library, and PyTorch brings a copy of its own.
if(NOT SKBUILD)
  find_package(dnnl 3 CONFIG QUIET)
endif()
if(dnnl_FOUND)
  message(STATUS "Found oneDNN ${dnnl_VERSION}")
  target_sources(faltung_backends PRIVATE vendors/onednn.cpp)
  # Only this file sees its headers, since their folder may hold other libraries', as conda's does.
  get_target_property(onednn_headers DNNL::dnnl INTERFACE_INCLUDE_DIRECTORIES)
  get_target_property(onednn_library DNNL::dnnl LOCATION)
  list(TRANSFORM onednn_headers PREPEND -isystem)
  set_source_files_properties(vendors/onednn.cpp TARGET_DIRECTORY faltung_backends
    PROPERTIES COMPILE_OPTIONS "${onednn_headers}")
  # It may need a newer libstdc++ than the compiler's, which then lies beside it at run time.
  target_link_libraries(faltung_backends PRIVATE ${onednn_library} -Wl,--allow-shlib-undefined)
  set_source_files_properties(solvers.cpp TARGET_DIRECTORY faltung_backends
    PROPERTIES COMPILE_DEFINITIONS FALTUNG_ONEDNN)
endif()
