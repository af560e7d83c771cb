# The simulated HIP run-time is compiled against AMD's own header, which so checks its signatures.
find_path(HIP_INCLUDE_DIR hip/hip_runtime_api.h)
if(NOT HIP_INCLUDE_DIR)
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
target_link_libraries(simulated_hip PRIVATE faltung_warnings)
target_link_libraries(simulated_miopen PUBLIC simulated_hip PRIVATE faltung_warnings)

add_executable(faltung_amd_tests hiprtc_test.cpp simulation_test.cpp)
target_link_libraries(faltung_amd_tests PRIVATE faltung_cli faltung_test_harness simulated_miopen)
