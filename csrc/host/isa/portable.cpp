// setup.py gives this file the compiler flags of its instruction set.
#include "../kernels/run.h"

void torch_pypto::run_portable(const Call& call, int threads) { run(call, threads); }
