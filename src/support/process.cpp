#include "support/process.hpp"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <initializer_list>

namespace faltung {
namespace {

/// The number at the start of the first of these variables that is set, or zero.
int64_t number_in(std::initializer_list<const char*> variables) {
  for (const char* variable : variables) {
    if (const char* value = std::getenv(variable)) return std::strtoll(value, nullptr, 10);
  }
  return 0;
}

}  // namespace

int share_of_cores() {
  int64_t machine = sysconf(_SC_NPROCESSORS_ONLN);
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
    machine = std::min(machine, quota / period);
  }
  // As torchrun, Open MPI and Slurm set them.
  const int64_t ranks =
      number_in({"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE"});
  int64_t share = machine / std::max<int64_t>(ranks, 1);
#ifdef __linux__
  if (cpu_set_t cores; sched_getaffinity(0, sizeof(cores), &cores) == 0) {
    share = std::min<int64_t>(share, CPU_COUNT(&cores));
  }
#endif
  return static_cast<int>(std::max<int64_t>(share, 1));
}

bool is_main_thread() {
#ifdef __APPLE__
  return pthread_main_np() != 0;
#else
  return gettid() == getpid();
#endif
}

bool is_first_rank() { return number_in({"RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"}) == 0; }

}  // namespace faltung
