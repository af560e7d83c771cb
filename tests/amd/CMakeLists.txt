# The simulated HIP run-time is compiled against AMD's own header, which so checks its signatures.
find_path(HIP_INCLUDE_DIR hip/hip_runtime_api.h)
if(NOT HIP_INCLUDE_DIR OR NOT TARGET runner)
  return()
endif()

# They bear the names that faltung looks for, and it takes a library that is already loaded.
add_library(simulated_hip SHARED simulated_hip.cpp)
add_library(simulated_miopen SHARED simulated_miopen.cpp)
set_target_properties(simulated_hip PROPERTIES OUTPUT_NAME amdhip64 SOVERSION 7)
set_target_properties(simulated_miopen PROPERTIES OUTPUT_NAME MIOpen SOVERSION 1)
set_target_properties(simulated_hip simulated_miopen PROPERTIES CXX_VISIBILITY_PRESET default)
target_include_directories(simulated_hip SYSTEM PRIVATE ${HIP_INCLUDE_DIR})
target_compile_definitions(simulated_hip PRIVATE __HIP_PLATFORM_AMD__)
target_include_directories(simulated_miopen PRIVATE ${PROJECT_SOURCE_DIR}/src
                           ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(simulated_hip PRIVATE runner faltung_warnings)
target_link_libraries(simulated_miopen PUBLIC simulated_hip PRIVATE faltung_warnings)

add_executable(faltung_amd_tests hiprtc_test.cpp simulation_test.cpp)
target_link_libraries(faltung_amd_tests PRIVATE faltung_cli faltung_test_harness simulated_miopen)

# This program has the host's compiler for its hipRTC, and so executes the kernels. Only they are
# instrumented, but AddressSanitizer's allocator serves the whole process.
add_library(host_hiprtc SHARED host_hiprtc.cpp)
set_target_properties(host_hiprtc PROPERTIES OUTPUT_NAME hiprtc SOVERSION 7
                      CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY host)
target_compile_definitions(host_hiprtc PRIVATE FALTUNG_HOST_COMPILER="${CMAKE_CXX_COMPILER}"
                           FALTUNG_TESTS="${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(host_hiprtc PRIVATE faltung_warnings)

add_executable(faltung_kernel_tests kernels_test.cpp)
target_link_libraries(faltung_kernel_tests PRIVATE faltung_test_harness simulated_hip host_hiprtc)
target_link_options(faltung_kernel_tests PRIVATE -fsanitize=address,undefined LINKER:--no-as-needed)
