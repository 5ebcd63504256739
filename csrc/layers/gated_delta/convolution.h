// The causal convolution of queries, keys and values, with SiLU.
#pragma once

#include "layers/gated_delta/columns.h"
#include "layers/gated_delta/states.h"

namespace torch_pypto {
namespace {

class Convolution {
 public:
  explicit Convolution(const Setup& setup)
      : call_(setup.call),
        kernel_(call_.delta.conv_kernel),
        taps_(kernel_.cols),
        columns_(call_),
        windows_(setup, call_.delta.conv, kernel_.rows, 1),
        thread_rows_(2 * taps_ + setup.chunk),
        rows_(setup.arena.matrix(setup.threads * thread_rows_, widest())),
        staging_(setup.staging(widest() * taps_)) {}

  // `projected` and `mixed` start at the chunk's first token. Queries and keys get length one.
  NEVER_INLINE void run(Team& team, Range chunk, const Matrix& projected,
                        const Matrix& mixed) const {
    const Index key_heads = call_.kv_heads, parts = 2 * key_heads + call_.heads;
    for_each_sequence(team, call_.delta.slots, chunk, parts, [&](Range tokens, Index index) {
      const bool is_value = index >= 2 * key_heads;
      const Part part = is_value            ? columns_.value(index - 2 * key_heads)
                        : index < key_heads ? columns_.query(index)
                                            : columns_.key(index - key_heads);
      // A row for each tap of the kernel, then of the window, and then for each token.
      const Matrix taps = from_row(rows_, team.rank() * thread_rows_),
                   inputs = from_row(taps, taps_);
      float* staged = own_row(staging_, team);
      load_taps(taps, {kernel_.data, 0, kernel_.stride, 0, taps_, kernel_.dtype}, part, staged);
      load_taps(inputs, windows_.before(tokens.first), part, staged);
      for (Index token = tokens.first; token < tokens.last; ++token) {
        const Matrix window = from_row(inputs, token - tokens.first + 1);
        const Index i = token - chunk.first;
        load_row(row<float>(window, taps_ - 1), elements(projected, i) + part.projected,
                 part.width);
        float* out = row<float>(mixed, i) + part.channel;
        convolve(out, window, taps, part.width);
        if (!is_value) normalize(out, part.width);
        if (const Cache kept = windows_.after(token)) store_taps(kept, window, part, staged);
      }
    });
  }

 private:
  using Part = DeltaColumns::Part;

  Index widest() const { return larger(call_.delta.key_dim, call_.head_dim); }

  void convolve(float* out, const Matrix& window, const Matrix& taps, Index width) const {
    fill(out, width, [&](Index at, Index n) {
      Vec sum{};
      for (Index tap = 0; tap < taps_; ++tap) {
        sum += load(row<float>(window, tap) + at, n) * load(row<float>(taps, tap) + at, n);
      }
      return silu(sum);
    });
  }

  static void normalize(float* x, Index width) {
    constexpr float kLengthEps = 1e-6f;
    scale_row(x, width, inverse_rms(x, width, kLengthEps / width) / __builtin_sqrtf(width));
  }

  // move(elements, their offset in [channels, taps], their count), in the longest runs there are.
  template <class Move>
  void in_runs(const Cache& tensor, Part part, Move move) const {
    const Index run = tensor.token_stride == taps_ ? part.width : 1;
    for (Index c = 0; c < part.width; c += run) {
      move(Elements{tensor.data, tensor.dtype} + (part.channel + c) * tensor.token_stride,
           c * taps_, run * taps_);
    }
  }

  // A tensor has a channel's taps together, and a vector needs the channels together.
  NEVER_INLINE void load_taps(const Matrix& to, const Cache& from, Part part, float* staged) const {
    if (from) {
      in_runs(from, part, [&](Elements x, Index at, Index n) { load_row(staged + at, x, n); });
    } else {
      set(staged, part.width * taps_, 0);
    }
    for (Index tap = 0; tap < taps_; ++tap) {
      for (Index c = 0; c < part.width; ++c) row<float>(to, tap)[c] = staged[c * taps_ + tap];
    }
  }

  NEVER_INLINE void store_taps(const Cache& to, const Matrix& from, Part part,
                               float* staged) const {
    for (Index tap = 0; tap < taps_; ++tap) {
      for (Index c = 0; c < part.width; ++c) staged[c * taps_ + tap] = row<float>(from, tap)[c];
    }
    in_runs(to, part, [&](Elements x, Index at, Index n) { store_row(x, staged + at, n); });
  }

  const Call& call_;
  const Matrix& kernel_;
  const Index taps_;
  const DeltaColumns columns_;
  const States windows_;
  const Index thread_rows_;
  const Matrix rows_, staging_;
};

}  // namespace
}  // namespace torch_pypto
