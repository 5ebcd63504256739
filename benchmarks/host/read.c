// Reads memory as fast as plain code can: the floor under any decode step.
#include <stdint.h>

typedef uint64_t Line __attribute__((vector_size(64), aligned(1)));

#if defined(__x86_64__)
#define IS_AMD __builtin_cpu_is("amd")
#define REQUEST(line) \
  (is_amd ? __builtin_prefetch(line + 24, 0, 0) : __builtin_prefetch(line + 16, 0, 3))
#else
#define IS_AMD 0
#define REQUEST(line) __builtin_prefetch(line + 32, 0, 2)
#endif

// Four streams a thread were faster than one, two or eight. It prefetches as the kernels do.
uint64_t read_all(const char** starts, const int64_t* sizes, int count, int threads) {
  uint64_t seen = 0;
  const int is_amd = IS_AMD;
#pragma omp parallel num_threads(threads) reduction(^ : seen)
  for (int i = 0; i < count; ++i) {
    const int64_t quarter = sizes[i] / sizeof(Line) / 4;
    Line all = {0};
#pragma omp for schedule(static) nowait
    for (int64_t at = 0; at < quarter; ++at) {
      for (int stream = 0; stream < 4; ++stream) {
        const Line* line = (const Line*)starts[i] + stream * quarter + at;
        REQUEST(line);
        all ^= *line;
      }
    }
    for (int lane = 0; lane < 8; ++lane) seen ^= all[lane];
  }
  return seen;
}
