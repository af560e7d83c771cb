# The kernels are compiled at run time, so all that they include goes into the library as text.
set(root ${PROJECT_SOURCE_DIR}/src)
file(GLOB kernel_files CONFIGURE_DEPENDS RELATIVE ${root} device/* families/*/*.cuh
     families/*/config.hpp ../gap_repair.hpp ../norm_sets.hpp ../sequence_map.hpp
     ../../problem/decode.hpp ../../problem/norm_operands.hpp)
faltung_embed(kernel_files ${root} ${kernel_files})
target_link_libraries(faltung_backends PRIVATE ${CMAKE_DL_LIBS})
