cmake_minimum_required(VERSION 3.22)
project(faltung VERSION 0.1.0 DESCRIPTION "Convolution for training neural networks" LANGUAGES CXX)

option(FALTUNG_TESTS "Build the C++ tests" OFF)
option(FALTUNG_PYTHON "Build the Python extension" OFF)
option(FALTUNG_BUNDLE_OPENMP "Put GCC's OpenMP library into the Python package" OFF)
option(FALTUNG_WERROR "Treat compiler warnings as errors" OFF)
set(FALTUNG_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(FALTUNG_SANITIZE)
  add_compile_options(-fsanitize=${FALTUNG_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${FALTUNG_SANITIZE})
endif()

# For faltung's own targets. Designated initialisers leave fields at their defaults on purpose.
add_library(faltung_warnings INTERFACE)
target_compile_options(faltung_warnings INTERFACE -Wall -Wextra -Wno-missing-field-initializers
                       $<$<BOOL:${FALTUNG_WERROR}>:-Werror>)

include(cmake/dependencies.cmake)
add_subdirectory(src)
add_subdirectory(src/cli)
include(cmake/install.cmake)

if(FALTUNG_PYTHON)
  add_subdirectory(python)
endif()
if(FALTUNG_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/runner EXCLUDE_FROM_ALL)
  add_subdirectory(tests/amd EXCLUDE_FROM_ALL)
  add_subdirectory(tests/metal EXCLUDE_FROM_ALL)
  add_subdirectory(tests/nvidia EXCLUDE_FROM_ALL)
endif()
