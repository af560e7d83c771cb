target_sources(faltung PRIVATE
  backend.cpp
  empty.cpp
  reference.cpp
  solvers.cpp
)
target_link_libraries(faltung PRIVATE hwy::hwy OpenMP::OpenMP_CXX)
