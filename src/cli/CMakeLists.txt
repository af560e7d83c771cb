add_library(faltung_cli STATIC cli.cpp commands.cpp floor.cpp problem_file.cpp reference.cpp table.cpp)
target_include_directories(faltung_cli PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(faltung_cli PUBLIC faltung
                      PRIVATE faltung_warnings CLI11::CLI11 nlohmann_json::nlohmann_json)
# These two are large header libraries, and optimising them would only lengthen the build.
set_source_files_properties(cli.cpp table.cpp PROPERTIES COMPILE_OPTIONS -O0)

add_executable(faltung_command main.cpp)
target_link_libraries(faltung_command PRIVATE faltung_cli faltung_warnings)
set_target_properties(faltung_command PROPERTIES OUTPUT_NAME faltung
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin
                      INSTALL_RPATH_USE_LINK_PATH ON)
