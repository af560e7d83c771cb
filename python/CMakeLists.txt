# Builds the extension and lays out the whole package beside it, so that
#
#   PYTHONPATH=<build folder>/python python -m pytest tests/python
#
# works with nothing installed. That folder holds no links and may be copied to another machine.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)
faltung_find_python_packages()

set(package ${CMAKE_CURRENT_BINARY_DIR}/faltung)

file(GLOB_RECURSE binding CONFIGURE_DEPENDS binding/*.cpp)
nanobind_add_module(faltung_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${binding})
target_include_directories(faltung_core SYSTEM PRIVATE ${dlpack_headers})
target_link_libraries(faltung_core PRIVATE faltung_cli faltung_warnings nlohmann_json::nlohmann_json)
set_target_properties(faltung_core PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})
if(APPLE)
  set_target_properties(faltung_core PROPERTIES INSTALL_RPATH @loader_path
                        INSTALL_RPATH_USE_LINK_PATH ON)
else()
  set_target_properties(faltung_core PROPERTIES INSTALL_RPATH $ORIGIN BUILD_WITH_INSTALL_RPATH ON)
  # A RUNPATH, unlike an RPATH, hides the interpreter's own library folder. In a conda environment the
  # system's libstdc++ and OpenMP would then come in first, and a later `import torch` would fail.
  target_link_options(faltung_core PRIVATE LINKER:--disable-new-dtags)
  # The library's symbols stay inside, where another copy of it in the process cannot replace them.
  target_link_options(faltung_core PRIVATE LINKER:--exclude-libs,ALL)
endif()
install(TARGETS faltung_core LIBRARY DESTINATION faltung COMPONENT python EXCLUDE_FROM_ALL)

# Distributions ship Highway only as a shared library, which the package then takes along.
get_target_property(highway_type hwy::hwy TYPE)
if(highway_type STREQUAL "SHARED_LIBRARY")
  set(highway ${package}/$<TARGET_SONAME_FILE_NAME:hwy::hwy>)
  add_custom_command(TARGET faltung_core POST_BUILD
                     COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:hwy::hwy> ${highway})
  install(FILES ${highway} DESTINATION faltung COMPONENT python EXCLUDE_FROM_ALL)
endif()

# It keeps its name, so that faltung and PyTorch share one copy, and one pool of threads. auditwheel
# would rename it.
if(FALTUNG_BUNDLE_OPENMP)
  file(REAL_PATH ${OpenMP_gomp_LIBRARY} openmp)
  install(FILES ${openmp} RENAME libgomp.so.1 DESTINATION faltung COMPONENT python EXCLUDE_FROM_ALL)
endif()

nanobind_add_stub(faltung_stub MODULE _core OUTPUT ${package}/_core.pyi PYTHON_PATH ${package}
                  DEPENDS faltung_core)
install(FILES ${package}/_core.pyi DESTINATION faltung COMPONENT python EXCLUDE_FROM_ALL)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} faltung/*.py
     faltung/*.cpp faltung/py.typed)
foreach(source IN LISTS sources)
  add_custom_command(OUTPUT ${source} DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/${source}
                     COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_CURRENT_SOURCE_DIR}/${source} ${source})
  list(APPEND copies ${CMAKE_CURRENT_BINARY_DIR}/${source})
endforeach()
add_custom_target(faltung_python ALL DEPENDS ${copies} faltung_stub)
