file(GLOB sources CONFIGURE_DEPENDS *_test.cpp support/*.cpp)
add_executable(faltung_tests ${sources})
target_include_directories(faltung_tests PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(faltung_tests PRIVATE
  FALTUNG_SUITE_DIR="${PROJECT_SOURCE_DIR}/suite")
target_link_libraries(faltung_tests PRIVATE faltung faltung_warnings hwy::hwy GTest::gmock
  GTest::gtest_main)

include(GoogleTest)
gtest_discover_tests(faltung_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
  PROPERTIES ENVIRONMENT FALTUNG_CACHE_DIR=) # Nothing is taken from, or left in, the user's cache.
