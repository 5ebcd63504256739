#include <cstdlib>
#include <memory>
#include <new>

#include "call.h"

namespace torch_pypto {

void* scratch_memory(Index bytes) {
  constexpr Index kAlignment = 64;
  constexpr Index kKept = 64 << 20;  // a long prefill's memory is returned at the next small call
  thread_local std::unique_ptr<void, decltype(&std::free)> memory(nullptr, std::free);
  thread_local Index size = 0;
  if (!memory || bytes > size || (size > kKept && bytes <= kKept)) {
    memory.reset();
    size = (bytes / kAlignment + 1) * kAlignment;
    memory.reset(std::aligned_alloc(kAlignment, size));
    if (!memory) throw std::bad_alloc();
  }
  return memory.get();
}

}  // namespace torch_pypto
