# The kernels are compiled at run time, so they go into the library as text, in this order.
set(kernel_files parameters.h common.metal direct.metal tiled.metal depthwise.metal)
faltung_embed(metal_files ${CMAKE_CURRENT_SOURCE_DIR}/kernels ${kernel_files})
