# What `cmake --install` gives: a shared library that exports only the public interface, its headers,
# the command line, and files for find_package and pkg-config.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(faltung_shared SHARED ${FALTUNG_OBJECTS})
target_link_libraries(faltung_shared PRIVATE faltung) # For what it links in turn.
target_include_directories(faltung_shared INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(faltung_shared INTERFACE cxx_std_20)
# Hidden visibility alone would still let the standard library's templates out. Apple's linker
# needs neither option: it binds each symbol to its library, and refuses one that is missing.
if(NOT APPLE)
  target_link_options(faltung_shared PRIVATE LINKER:--no-undefined
                      LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map)
endif()
# The C++ structs grow between minor releases, so their programs must then be compiled again.
set_target_properties(faltung_shared PROPERTIES OUTPUT_NAME faltung EXPORT_NAME faltung
                      VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
                      INSTALL_RPATH_USE_LINK_PATH ON)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/faltung)
install(TARGETS faltung_shared EXPORT faltung)
install(TARGETS faltung_command)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/faltung TYPE INCLUDE)
install(EXPORT faltung NAMESPACE faltung:: FILE faltung-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(faltung-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/faltung-config-version.cmake DESTINATION ${package_folder})

# Relative to the file itself, so that it holds under any prefix.
foreach(folder LIBDIR INCLUDEDIR)
  file(RELATIVE_PATH to_${folder} ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_${folder}})
endforeach()
file(CONFIGURE OUTPUT faltung.pc @ONLY CONTENT [[
Name: faltung
Description: @PROJECT_DESCRIPTION@
Version: @PROJECT_VERSION@
Cflags: -I${pcfiledir}/@to_INCLUDEDIR@
Libs: -L${pcfiledir}/@to_LIBDIR@ -lfaltung
]])
install(FILES ${PROJECT_BINARY_DIR}/faltung.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
