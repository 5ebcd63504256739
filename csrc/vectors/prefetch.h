// Asking for memory before it is read.
#pragma once

#include "vectors/vector.h"

namespace torch_pypto {
namespace {

// The distant parts of a weight that a thread reads at once. Four long streams keep more requests
// in flight than one, and far more than four neighbouring rows do.
constexpr int kMemoryStreams = 4;

// Where prefetched memory is brought: the locality of __builtin_prefetch.
enum class Level { kOnlyL1 = 0, kL2 = 2, kL1 = 3 };

// Asks for the cache lines of `bytes` bytes. The address is an integer because it may lie past the
// tensor, which is harmless to a prefetch.
template <Level kLevel = Level::kL2>
ALWAYS_INLINE void prefetch(std::uintptr_t address, Index bytes) {
  for (Index at = 0; at < bytes; at += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + at), 0, int(kLevel));
  }
}

ALWAYS_INLINE void prefetch(Level level, std::uintptr_t address, Index bytes) {
  level == Level::kL1   ? prefetch<Level::kL1>(address, bytes)
  : level == Level::kL2 ? prefetch(address, bytes)
                        : prefetch<Level::kOnlyL1>(address, bytes);
}

// How a stream is prefetched, and how many bytes ahead.
struct Prefetch {
  Level level;
  Index bytes;
};

constexpr Prefetch kFarPrefetch{Level::kL2, 2 << 10};

// For memory that is used once. These beat kFarPrefetch by a tenth on Zen 5, and by 4% on Skylake.
inline Prefetch prefetch_for_one_use() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd") ? Prefetch{Level::kOnlyL1, 1536} : Prefetch{Level::kL1, 1024};
#else
  return kFarPrefetch;
#endif
}

}  // namespace
}  // namespace torch_pypto
