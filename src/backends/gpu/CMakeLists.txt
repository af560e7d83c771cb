# The kernels are compiled at run time, so all that they include goes into the library as text.
set(root ${PROJECT_SOURCE_DIR}/src)
file(GLOB kernel_files CONFIGURE_DEPENDS RELATIVE ${root} device/* families/*/*.cuh
     families/*/config.hpp ../norm_sets.hpp ../sequence_map.hpp ../../problem/decode.hpp
     ../../problem/norm_operands.hpp)
list(TRANSFORM kernel_files PREPEND ${root}/ OUTPUT_VARIABLE kernel_paths)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/kernel_files.inc)
add_custom_command(OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DROOT=${root} "-DFILES=${kernel_files}" -DOUTPUT=${embedded}
          -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${kernel_paths} ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  COMMENT "Embedding the GPU kernels" VERBATIM)
add_custom_target(faltung_kernel_files DEPENDS ${embedded})
add_dependencies(faltung_backends faltung_kernel_files)
target_include_directories(faltung_backends PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(faltung_backends PRIVATE ${CMAKE_DL_LIBS})
