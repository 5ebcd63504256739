// setup.py gives this file the compiler flags of its instruction set.
#include "layers/run.h"

void torch_pypto::run_avx512(const Call* const* calls, Index count, int threads) {
  run(calls, count, threads);
}
