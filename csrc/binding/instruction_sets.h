// Which builds of the kernels this processor runs.
#pragma once

#include <string>
#include <vector>
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "call.h"

namespace torch_pypto {

struct InstructionSet {
  std::string name;
  Kernels* run;
};

// Those that this machine can run, the widest first.
inline std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) {
      if (__builtin_cpu_supports("avx512bf16")) found.push_back({"avx512_bf16", run_avx512_bf16});
      found.push_back({"avx512_vnni", run_avx512_vnni});
    }
    found.push_back({"avx512", run_avx512});
  }
  // Every processor with these two has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    found.push_back({"avx2", run_avx2});
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back({"neon_dot", run_neon_dot});
#endif
  found.push_back({"portable", run_portable});
  return found;
}

}  // namespace torch_pypto
