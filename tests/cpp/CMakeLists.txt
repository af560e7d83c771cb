file(GLOB sources CONFIGURE_DEPENDS harness/*.cpp)
add_library(faltung_test_harness STATIC ${sources})
target_include_directories(faltung_test_harness PUBLIC .)
target_link_libraries(faltung_test_harness PUBLIC faltung_edge_cases faltung_warnings hwy::hwy
  GTest::gmock GTest::gtest_main)
# Most of the tests' time goes into these two, and sanitizers would make that fifteen times as long.
set_source_files_properties(harness/conformance.cpp harness/defined_results.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-fno-sanitize=all")

file(GLOB sources CONFIGURE_DEPENDS */*_test.cpp)
add_executable(faltung_tests ${sources})
target_link_libraries(faltung_tests PRIVATE faltung_test_harness)
# The time goes into the harness and the library, so optimising these would only lengthen the build.
set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(planner/released_stores_test.cpp PROPERTIES
  COMPILE_DEFINITIONS FALTUNG_STORES="${PROJECT_SOURCE_DIR}/tests/stores")
set_source_files_properties(backends/cost_models_test.cpp PROPERTIES
  COMPILE_DEFINITIONS FALTUNG_COST_TIMINGS="${PROJECT_SOURCE_DIR}/suite/results/costs"
  INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/bench)

include(GoogleTest)
gtest_discover_tests(faltung_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
  PROPERTIES ENVIRONMENT FALTUNG_CACHE_DIR=) # Nothing is taken from, or left in, the user's cache.

foreach(tool plan_overhead fit_costs)
  add_executable(${tool} ${PROJECT_SOURCE_DIR}/bench/${tool}.cpp)
  target_include_directories(${tool} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${tool} PRIVATE faltung faltung_warnings)
  set_target_properties(${tool} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endforeach()

# For ThreadSanitizer, which needs a build of its own.
add_executable(faltung_concurrency_tests EXCLUDE_FROM_ALL api/concurrency_test.cpp)
target_include_directories(faltung_concurrency_tests PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(faltung_concurrency_tests PRIVATE faltung GTest::gtest_main)

# For an emulated processor, where there is time to build and run only these.
list(FILTER sources INCLUDE REGEX "/(conformance|cpu_[a-z_]+)_test\\.cpp$")
add_executable(faltung_cpu_tests EXCLUDE_FROM_ALL ${sources})
target_link_libraries(faltung_cpu_tests PRIVATE faltung_test_harness)
