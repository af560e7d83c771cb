// This process's place on its machine and among the ranks of a distributed job.
#pragma once

namespace faltung {

/// How many threads it may keep busy: no more than its affinity and its container's quota allow, or
/// than its share of the machine if a launcher has put several ranks there.
int share_of_cores();

/// True also where there is no launcher.
bool is_first_rank();

bool is_main_thread();

}  // namespace faltung
