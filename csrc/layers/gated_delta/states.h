// Where a sequence's state is, before and after each of its tokens.
#pragma once

#include "stage.h"

namespace torch_pypto {
namespace {

// work(tokens, part) for each sequence's tokens within the chunk, and each part in [0, parts).
template <class Work>
void for_each_sequence(Team& team, const StateSlots& slots, Range chunk, Index parts, Work work) {
  const Index first = slots.sequences[chunk.first], last = slots.sequences[chunk.last - 1];
  team.deal((last + 1 - first) * parts, [&](Index item) {
    const Index* start = slots.starts + first + item / parts;
    const Range tokens{larger(start[0], chunk.first), smaller(start[1], chunk.last)};
    if (tokens.size() > 0) work(tokens, item % parts);
  });
}

// One of the two caches, whose slot is [outer, inner, width] or, with an `inner` of 1, [outer,
// width].
class States {
 public:
  States(const Setup& setup, const Cache& cache, Index outer, Index inner)
      : slots_(setup.call.delta.slots), chunk_(setup.chunk), cache_(cache) {
    const Index pages = setup.call.tokens > chunk_ ? 2 : 0;
    const Matrix room = setup.arena.matrix(pages, outer * inner * cache.width, cache.dtype);
    carried_ = {room.data, room.stride, inner * cache.width, cache.width, cache.width, cache.dtype};
  }

  // Null data stands for zeros. `token` is its sequence's first within a chunk.
  Cache before(Index token) const {
    const Index sequence = slots_.sequences[token];
    return token > slots_.starts[sequence] ? after(token - 1) : page(cache_, slots_.from[sequence]);
  }

  // Null data if nothing needs it but the next token of the chunk.
  Cache after(Index token) const {
    const Index sequence = slots_.sequences[token], left = slots_.starts[sequence + 1] - 1 - token;
    const Index slot = left < slots_.kept ? slots_.to[sequence * slots_.kept + left] : -1;
    // One sequence may still read what the last chunk left while another writes for the next.
    if (slot < 0 && left > 0 && (token + 1) % chunk_ == 0)
      return page(carried_, token / chunk_ % 2);
    return page(cache_, slot);
  }

 private:
  static Cache page(Cache cache, Index index) {
    const Elements first{cache.data, cache.dtype};
    cache.data = index < 0 ? nullptr : (first + index * cache.page_stride).data;
    return cache;
  }

  const StateSlots& slots_;
  const Index chunk_;
  const Cache cache_;
  Cache carried_;
};

}  // namespace
}  // namespace torch_pypto
