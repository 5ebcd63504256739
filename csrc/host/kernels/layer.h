// A layer with grouped-query attention, or some of its stages.
#pragma once

#include "attention.h"
#include "back.h"
#include "qkv.h"

namespace torch_pypto {
namespace {

template <class T>
class Layer {
 public:
  explicit Layer(const Setup& setup)
      : call_(setup.call),
        chunk_(setup.chunk),
        qkv_(setup),
        query_(call_.query ? call_.query : between_stages(setup.arena)),
        attended_(call_.attended ? call_.attended : between_stages(setup.arena)),
        attention_(call_, call_.paging.lengths ? chunk_ : 0, setup.threads, setup.arena),
        back_(setup) {}

  static Index most_tokens(const Call&) { return kChunkTokens; }

  void run(Team& team) const {
    // A token may see later tokens of the same call, so the whole cache is written first.
    if (call_.q)
      in_chunks(call_.tokens, chunk_, [&](Range tokens) { qkv_.run(team, tokens, query_); });
    in_chunks(call_.tokens, chunk_, [&](Range tokens) {
      if (call_.paging.lengths) attention_.run(team, tokens, query_, attended_);
      if (Back::is_needed(call_)) back_.run(team, tokens, from_row(attended_, tokens.first));
    });
  }

 private:
  Matrix between_stages(Arena& arena) const {
    return arena.matrix(call_.tokens, call_.q && call_.o ? call_.heads * call_.head_dim : 0,
                        call_.dtype);
  }

  const Call& call_;
  const Index chunk_;
  const Qkv qkv_;
  const Matrix query_, attended_;
  const Attention<T> attention_;
  const Back back_;
};

}  // namespace
}  // namespace torch_pypto
