// One core's on-chip memories, at the A2's sizes.

#include <sys/mman.h>

#include "tiles.h"

namespace {

// By TileType: the unified buffer, L1, L0A, L0B and L0C.
constexpr std::int64_t kBytes[] = {192 << 10, 512 << 10, 64 << 10, 64 << 10, 128 << 10};
constexpr const char* kNames[] = {"the unified buffer", "L1", "L0A", "L0B", "L0C"};

// The wheel's tile ops cut some of its addresses to 32 bits. Their scalar code indexes it
// unchecked, so nothing else is mapped near it.
char* unified_buffer() {
  constexpr std::int64_t kMargin = 256 << 20;
  auto* middle = reinterpret_cast<char*>(0xe0000000);
  if (mmap(middle - kMargin, 2 * kMargin, PROT_NONE,
           MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == MAP_FAILED) {
    throw core::Fault("no room for the unified buffer");
  }
  mprotect(middle, kBytes[0], PROT_READ | PROT_WRITE);
  return middle;
}

char* const memories[] = {unified_buffer(), new char[kBytes[1]], new char[kBytes[2]],
                          new char[kBytes[3]], new char[kBytes[4]]};

}  // namespace

std::uint64_t core::on_chip(std::uint64_t offset) {
  return reinterpret_cast<std::uint64_t>(memories[0]) + offset;
}

void core::poison_on_chip(bool cube) {
  for (int i = cube; i < (cube ? 5 : 1); ++i) std::memset(memories[i], 0xff, kBytes[i]);
}

char* pto::bytes_of(In tile, Index bytes) {
  if (tile.memory > TileType::Acc) unwritten("a bias or scaling tile");
  const int memory = static_cast<int>(tile.memory);
  const Index offset = tile.address - core::on_chip(0);
  if (offset < 0 || offset + bytes > kBytes[memory]) {
    throw core::Fault(std::string("an access outside ") + kNames[memory]);
  }
  require(offset % kBlock == 0, "a tile that does not start on a block of 32 bytes");
  return memories[memory] + offset;
}

void pto::unwritten(const char* what) {
  throw core::Fault(std::string("the stand-in lacks ") + what);
}

void pto::Axes::fill(const std::int64_t* given) {
  for (std::int64_t& axis : at) axis = axis == -1 ? *given++ : axis;
}
