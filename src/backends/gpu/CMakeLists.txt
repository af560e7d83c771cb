# The kernels are compiled at run time, so their sources go into the library as text.
file(GLOB kernel_files CONFIGURE_DEPENDS kernels/*)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/kernel_files.inc)
add_custom_command(OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DFOLDER=${CMAKE_CURRENT_SOURCE_DIR}/kernels -DOUTPUT=${embedded}
          -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${kernel_files} ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  COMMENT "Embedding the GPU kernels")
add_custom_target(faltung_kernel_files DEPENDS ${embedded})
add_dependencies(faltung faltung_kernel_files)
target_include_directories(faltung PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
target_sources(faltung PRIVATE ${sources})
target_link_libraries(faltung PRIVATE ${CMAKE_DL_LIBS})
