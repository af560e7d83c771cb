# Each folder here is a layer with a target of its own. A layer's include path holds only itself and
# the layers that it names, so an include in the wrong direction does not compile.

function(faltung_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "USES;WITHOUT")
  set(folder ${CMAKE_CURRENT_SOURCE_DIR}/${name})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  list(TRANSFORM arg_WITHOUT PREPEND ${folder}/)
  list(REMOVE_ITEM sources ${arg_WITHOUT})
  add_library(faltung_${name} OBJECT ${sources})

  set(view ${PROJECT_BINARY_DIR}/layers/${name})
  file(MAKE_DIRECTORY ${view})
  file(CREATE_LINK ${folder} ${view}/${name} SYMBOLIC)
  target_include_directories(faltung_${name} PUBLIC ${view} ${PROJECT_SOURCE_DIR}/include)
  list(TRANSFORM arg_USES PREPEND faltung_)
  target_link_libraries(faltung_${name} PUBLIC ${arg_USES} PRIVATE faltung_warnings)
  set(objects ${objects} $<TARGET_OBJECTS:faltung_${name}> PARENT_SCOPE)
endfunction()

# Gives the backends NAME.inc, which holds the text of these files under the folder.
function(faltung_embed name root)
  set(files ${ARGN})
  list(TRANSFORM files PREPEND ${root}/ OUTPUT_VARIABLE paths)
  set(script ${PROJECT_SOURCE_DIR}/cmake/embed.cmake)
  add_custom_command(OUTPUT ${name}.inc DEPENDS ${paths} ${script} VERBATIM
    COMMAND ${CMAKE_COMMAND} -DROOT=${root} "-DFILES=${files}" -DOUTPUT=${name}.inc -P ${script})
  add_custom_target(faltung_${name} DEPENDS ${name}.inc)
  add_dependencies(faltung_backends faltung_${name})
  target_include_directories(faltung_backends PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
endfunction()

faltung_layer(support)
faltung_layer(problem USES support)
faltung_layer(backends USES problem WITHOUT cpu/vendors/onednn.cpp)
faltung_layer(adapters USES backends)
faltung_layer(planner USES backends)
faltung_layer(api USES adapters planner)

target_link_libraries(faltung_support PUBLIC Threads::Threads)
set_source_files_properties(api/c.cpp PROPERTIES
  COMPILE_DEFINITIONS FALTUNG_VERSION="${PROJECT_VERSION}")
add_subdirectory(backends/cpu)
add_subdirectory(backends/gpu)
add_subdirectory(backends/metal)

# All layers in one archive, for the command line, the Python extension and the tests.
add_library(faltung STATIC ${objects})
add_library(faltung::faltung ALIAS faltung)
target_compile_features(faltung PUBLIC cxx_std_20)
target_include_directories(faltung PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(faltung PRIVATE faltung_api) # For the libraries that the layers link.
set(FALTUNG_OBJECTS ${objects} PARENT_SCOPE)
