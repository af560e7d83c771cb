add_library(faltung STATIC
  adapters/bias.cpp
  adapters/relayout.cpp
  adapters/split.cpp
  adapters/staging.cpp
  api/arguments.cpp
  api/c.cpp
  api/call.cpp
  api/conv.cpp
  api/geometry.cpp
  api/lower.cpp
  api/overlap.cpp
  api/registry.cpp
  core/buffer.cpp
  core/disk_cache.cpp
  core/fork.cpp
  core/log.cpp
  core/problem.cpp
  core/problem_text.cpp
  core/random.cpp
  core/shape.cpp
  core/tensor.cpp
  plan/answer.cpp
  plan/choose.cpp
  plan/contest.cpp
  plan/measure.cpp
  plan/offers.cpp
  plan/plan.cpp
  plan/planner.cpp
  plan/proof.cpp
  plan/race.cpp
  plan/stand_in.cpp
  plan/store.cpp
  plan/tuning.cpp
)
add_library(faltung::faltung ALIAS faltung)
target_include_directories(faltung
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
set_source_files_properties(api/c.cpp PROPERTIES
  COMPILE_DEFINITIONS FALTUNG_VERSION="${PROJECT_VERSION}")
target_compile_features(faltung PUBLIC cxx_std_20)
target_link_libraries(faltung PRIVATE $<BUILD_INTERFACE:faltung_warnings> Threads::Threads)

add_subdirectory(backends/cpu)
add_subdirectory(backends/gpu)
