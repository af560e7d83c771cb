find_package(Boost CONFIG QUIET COMPONENTS context)
if(NOT Boost_FOUND)
  return()
endif()

add_library(runner SHARED runner.cpp)
set_target_properties(runner PROPERTIES CXX_VISIBILITY_PRESET default)
target_include_directories(runner INTERFACE .)
target_link_libraries(runner PRIVATE Boost::context faltung_warnings)
