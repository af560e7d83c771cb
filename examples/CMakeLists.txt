# A project of its own, which uses an installed faltung:
#
#   cmake -S examples -B /tmp/examples -DCMAKE_PREFIX_PATH=<where faltung is installed>
cmake_minimum_required(VERSION 3.22)
project(faltung_examples LANGUAGES C CXX)

find_package(faltung 0.1 REQUIRED)

add_executable(blur blur.c)
target_link_libraries(blur PRIVATE faltung::faltung)

add_executable(learn_filter learn_filter.cpp)
target_link_libraries(learn_filter PRIVATE faltung::faltung)
