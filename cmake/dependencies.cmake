# Each dependency is taken from the system if it is installed, and otherwise fetched at a pinned
# release.

include(FetchContent)
if(POLICY CMP0135)
  cmake_policy(SET CMP0135 NEW) # Unpacked files are as old as their unpacking.
endif()

function(faltung_dependency name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "MINIMUM;URL;SHA256;PACKAGES" "OPTIONS")
  find_package(${name} ${arg_MINIMUM} CONFIG QUIET)
  if(${name}_FOUND)
    return()
  endif()

  message(NOTICE "Fetching ${name}. To build offline, install ${arg_PACKAGES}.")
  foreach(option IN LISTS arg_OPTIONS)
    string(REPLACE "=" ";" assignment ${option})
    set(${assignment} CACHE BOOL "")
  endforeach()
  set(BUILD_SHARED_LIBS OFF)
  FetchContent_Declare(${name} URL ${arg_URL} URL_HASH SHA256=${arg_SHA256})
  FetchContent_MakeAvailable(${name})
  FetchContent_GetProperties(${name} SOURCE_DIR source)
  set_property(DIRECTORY ${source} PROPERTY EXCLUDE_FROM_ALL ON)
endfunction()

# These come as Python packages, so the interpreter must have been found. DLPack's header has none
# of its own, and comes with its makers' apache-tvm-ffi.
macro(faltung_find_python_packages)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import nanobind, tvm_ffi.libinfo as ffi
print(nanobind.cmake_dir(), ffi.find_dlpack_include_path(), sep=';', end='')"
                  OUTPUT_VARIABLE folders RESULT_VARIABLE failure)
  if(failure)
    message(FATAL_ERROR "The Python extension needs two packages: "
                        "${Python_EXECUTABLE} -m pip install nanobind apache-tvm-ffi")
  endif()
  list(POP_FRONT folders nanobind_ROOT dlpack_headers)
  find_package(nanobind CONFIG REQUIRED)
endmacro()

find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

faltung_dependency(hwy MINIMUM 1.0.3 PACKAGES "libhwy-dev (Debian) or libhwy (conda-forge)"
  URL https://github.com/google/highway/archive/refs/tags/1.0.7.tar.gz
  SHA256 5434488108186c170a5e2fca5e3c9b6ef59a1caa4d520b008a9b8be6b8abe6c5
  OPTIONS HWY_ENABLE_CONTRIB=OFF HWY_ENABLE_EXAMPLES=OFF HWY_ENABLE_INSTALL=OFF HWY_ENABLE_TESTS=OFF)
if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()

faltung_dependency(CLI11 MINIMUM 2.1 PACKAGES "libcli11-dev (Debian) or cli11 (conda-forge)"
  URL https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.4.2.tar.gz
  SHA256 f2d893a65c3b1324c50d4e682c0cdc021dd0477ae2c048544f39eed6654b699a)
faltung_dependency(nlohmann_json MINIMUM 3.10
  PACKAGES "nlohmann-json3-dev (Debian) or nlohmann_json (conda-forge)"
  URL https://github.com/nlohmann/json/releases/download/v3.11.3/json.tar.xz
  SHA256 d6c65aca6b1ed68e7a182f4757257b107ae403032760ed6ef121c9d55e81757d)

if(FALTUNG_TESTS)
  faltung_dependency(GTest MINIMUM 1.11
    PACKAGES "libgtest-dev and libgmock-dev (Debian) or gtest (conda-forge)"
    URL https://github.com/google/googletest/archive/refs/tags/v1.14.0.tar.gz
    SHA256 8ad598c73ad796e0d8280b082cebd82a630d73e73cd3c70057938a6501bba5d7
    OPTIONS INSTALL_GTEST=OFF)
endif()
