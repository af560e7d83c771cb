// An NVRTC that is too old for faltung's kernels. Only its version is asked for.
#include <nvrtc.h>

// NOLINTNEXTLINE(readability-identifier-naming)
nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = 12;
  *minor = 2;
  return NVRTC_SUCCESS;
}
