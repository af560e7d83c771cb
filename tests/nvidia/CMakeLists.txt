# `./dev test-nvidia` unpacks requirements.txt here.
set(nvidia ${PROJECT_BINARY_DIR}/nvidia/nvidia)
if(NOT EXISTS ${nvidia}/cu13/include/cuda.h)
  return()
endif()
add_library(nvidia_headers INTERFACE)
target_include_directories(nvidia_headers SYSTEM INTERFACE ${nvidia}/cu13/include
                           ${nvidia}/cudnn/include)

# The stubs bear the names that faltung looks for, and it takes a library that is already loaded.
add_library(stub_machine SHARED machine.cpp)
add_library(stub_cuda SHARED stub_cuda.cpp)
add_library(stub_old_cuda SHARED stub_cuda.cpp)
add_library(stub_cudnn SHARED stub_cudnn.cpp)
add_library(stub_old_nvrtc SHARED stub_old_nvrtc.cpp)
set(stubs stub_cuda stub_old_cuda stub_cudnn stub_old_nvrtc)
set_target_properties(stub_cuda stub_old_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
set_target_properties(stub_old_cuda PROPERTIES LIBRARY_OUTPUT_DIRECTORY old)
set_target_properties(stub_cudnn PROPERTIES OUTPUT_NAME cudnn SOVERSION 9)
set_target_properties(stub_old_nvrtc PROPERTIES OUTPUT_NAME nvrtc SOVERSION 12
                      LIBRARY_OUTPUT_DIRECTORY old)
set_target_properties(stub_machine ${stubs} PROPERTIES CXX_VISIBILITY_PRESET default)
target_compile_definitions(stub_old_cuda PRIVATE STUB_WITHOUT_LATER_FUNCTIONS)
target_link_libraries(stub_machine PRIVATE faltung_warnings)
foreach(stub ${stubs})
  target_link_libraries(${stub} PRIVATE stub_machine nvidia_headers faltung_warnings)
endforeach()

add_executable(faltung_nvidia_tests declarations.cpp driver_test.cpp fixture.cpp vendors_test.cpp)
add_dependencies(faltung_nvidia_tests ${stubs})
target_link_libraries(faltung_nvidia_tests PRIVATE faltung_cli faltung_test_harness stub_machine
                      nvidia_headers)
target_compile_options(faltung_nvidia_tests PRIVATE -O0) # Optimising would only lengthen the build.
target_compile_definitions(faltung_nvidia_tests PRIVATE
  NVIDIA_FOLDER="${nvidia}"
  STUB_CUDA="$<TARGET_FILE:stub_cuda>"
  STUB_OLD_CUDA="$<TARGET_FILE:stub_old_cuda>"
  STUB_OLD_NVRTC="$<TARGET_FILE:stub_old_nvrtc>"
  STUB_CUDNN="$<TARGET_FILE:stub_cudnn>")
