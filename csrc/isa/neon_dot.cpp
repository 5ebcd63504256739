// setup.py gives this file the compiler flags of its instruction set.
#include "layers/run.h"

void torch_pypto::run_neon_dot(const Call* const* calls, Index count, int threads) {
  run(calls, count, threads);
}
