# A library of its own, so that the tests can have it without the rest of the command line.
set(table ${PROJECT_SOURCE_DIR}/suite/edge_cases.csv)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${table})
file(READ ${table} edge_cases)
file(CONFIGURE OUTPUT edge_cases.inc @ONLY CONTENT [[R"table(@edge_cases@)table"]])
add_library(faltung_edge_cases STATIC edge_cases.cpp)
target_include_directories(faltung_edge_cases PUBLIC ${PROJECT_SOURCE_DIR}/src
                           PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(faltung_edge_cases PUBLIC faltung PRIVATE faltung_warnings)

add_library(faltung_cli STATIC cli.cpp commands.cpp floor.cpp log_lines.cpp problem_file.cpp
            table.cpp)
target_link_libraries(faltung_cli PUBLIC faltung_edge_cases
                      PRIVATE faltung_warnings CLI11::CLI11 nlohmann_json::nlohmann_json)
# These two are large header libraries, and optimising them would only lengthen the build.
set_source_files_properties(cli.cpp table.cpp PROPERTIES COMPILE_OPTIONS -O0)

add_executable(faltung_command main.cpp)
target_link_libraries(faltung_command PRIVATE faltung_cli faltung_warnings)
set_target_properties(faltung_command PROPERTIES OUTPUT_NAME faltung
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin
                      INSTALL_RPATH_USE_LINK_PATH ON)
