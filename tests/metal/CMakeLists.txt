if(NOT TARGET runner OR NOT Python_EXECUTABLE)
  return()
endif()

# Only the kernels are instrumented, but AddressSanitizer's allocator serves the whole process.
add_executable(faltung_metal_tests conformance_test.cpp)
target_compile_definitions(faltung_metal_tests PRIVATE FALTUNG_PYTHON="${Python_EXECUTABLE}"
                           FALTUNG_SHADER_SCRIPT="${CMAKE_CURRENT_SOURCE_DIR}/shader.py")
target_link_libraries(faltung_metal_tests PRIVATE faltung_test_harness runner)
target_link_options(faltung_metal_tests PRIVATE -fsanitize=address)
