# A project of its own, since libFuzzer needs clang. It builds only the code that reads input.
cmake_minimum_required(VERSION 3.22)
project(faltung_fuzzers LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../..)

include_directories(${root}/include ${root}/src)
add_compile_options(-O1 -gline-tables-only -fsanitize=fuzzer-no-link,address,undefined
                    -fno-sanitize-recover=all)
add_link_options(-fsanitize=fuzzer,address,undefined)

set(sources api/arguments.cpp api/geometry.cpp api/lower.cpp api/overlap.cpp cli/log_lines.cpp
            cli/problem_file.cpp planner/store/record.cpp problem/activation.cpp
            problem/operands.cpp problem/problem.cpp problem/problem_text.cpp problem/shape.cpp
            problem/tensor.cpp)
list(TRANSFORM sources PREPEND ${root}/src/)
add_library(readers OBJECT fuzzer.cpp ${sources})
foreach(name arguments problems tuning)
  add_executable(${name} ${name}_fuzzer.cpp)
  target_link_libraries(${name} PRIVATE readers)
endforeach()
