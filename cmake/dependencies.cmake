# Each dependency is taken from the system if it is installed, and otherwise fetched at a pinned
# release. Where that fails too, the error names the package to install.

function(faltung_dependency name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "MINIMUM;REPOSITORY;TAG;DEBIAN;CONDA" "OPTIONS")
  find_package(${name} ${arg_MINIMUM} CONFIG QUIET)
  if(${name}_FOUND)
    return()
  endif()

  # Not FetchContent, whose failure cannot be caught to say what would have helped.
  set(source ${PROJECT_BINARY_DIR}/_deps/${name}-${arg_TAG})
  if(NOT EXISTS ${source}/CMakeLists.txt)
    message(STATUS "${name} is not installed: fetching ${arg_TAG} from ${arg_REPOSITORY}")
    execute_process(COMMAND git clone --quiet --depth 1 --branch ${arg_TAG} ${arg_REPOSITORY} ${source}
                    TIMEOUT 300 RESULT_VARIABLE failure ERROR_VARIABLE reason)
    if(failure)
      message(FATAL_ERROR "faltung needs ${name} ${arg_MINIMUM} or later, which is not installed "
                          "and could not be fetched. Install ${arg_DEBIAN} (Debian, Ubuntu) or "
                          "${arg_CONDA} (conda-forge).\n${failure}: ${reason}")
    endif()
  endif()

  foreach(option IN LISTS arg_OPTIONS)
    string(REPLACE "=" ";" assignment ${option})
    set(${assignment} CACHE BOOL "")
  endforeach()
  set(BUILD_SHARED_LIBS OFF)
  add_subdirectory(${source} ${source}-build EXCLUDE_FROM_ALL)
endfunction()

# nanobind comes as a Python package, so this needs the interpreter to have been found.
macro(faltung_find_nanobind)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_package(nanobind CONFIG QUIET)
  if(NOT nanobind_FOUND)
    message(FATAL_ERROR "The Python extension needs nanobind: "
                        "${Python_EXECUTABLE} -m pip install nanobind")
  endif()
endmacro()

find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

faltung_dependency(hwy MINIMUM 1.0.3 DEBIAN libhwy-dev CONDA libhwy
                   REPOSITORY https://github.com/google/highway.git TAG 1.0.7
                   OPTIONS HWY_ENABLE_CONTRIB=OFF HWY_ENABLE_EXAMPLES=OFF HWY_ENABLE_INSTALL=OFF
                           HWY_ENABLE_TESTS=OFF)
if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()

faltung_dependency(CLI11 MINIMUM 2.1 DEBIAN libcli11-dev CONDA cli11
                   REPOSITORY https://github.com/CLIUtils/CLI11.git TAG v2.4.2)
faltung_dependency(nlohmann_json MINIMUM 3.10 DEBIAN nlohmann-json3-dev CONDA nlohmann_json
                   REPOSITORY https://github.com/nlohmann/json.git TAG v3.11.3)

if(FALTUNG_TESTS)
  faltung_dependency(GTest MINIMUM 1.11 DEBIAN "libgtest-dev and libgmock-dev" CONDA gtest
                     REPOSITORY https://github.com/google/googletest.git TAG v1.14.0
                     OPTIONS INSTALL_GTEST=OFF)
endif()
