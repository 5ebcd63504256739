// The gated delta rule, token by token, and the gated norm of what it reads.
#pragma once

#include "layers/gated_delta/convolution.h"

namespace torch_pypto {
namespace {

// The columns of a head's state do not depend on each other. So a strip of them stays in L1 while a
// sequence's tokens pass, and one pass over it serves a token's update and query and the next key.
class DeltaRule {
 public:
  explicit DeltaRule(const Setup& setup)
      : call_(setup.call),
        delta_(call_.delta),
        columns_(call_),
        convolution_(setup),
        states_(setup, delta_.recurrent, call_.heads, delta_.key_dim),
        mixed_(setup.arena.matrix(setup.chunk, delta_.conv_kernel.rows)),
        decays_(setup.staging(setup.chunk)),
        betas_(setup.staging(setup.chunk)),
        strips_(setup.staging(delta_.key_dim * kStrip)),
        staging_(setup.staging(call_.head_dim)) {}

  // `projected` and `out` start at the chunk's first token.
  NEVER_INLINE void run(Team& team, Range chunk, const Matrix& projected, const Matrix& out) const {
    convolution_.run(team, chunk, projected, mixed_);
    for_each_sequence(team, delta_.slots, chunk, call_.heads, [&](Range tokens, Index head) {
      const Index width = call_.head_dim;
      const Range rows{tokens.first - chunk.first, tokens.last - chunk.first};
      find_gates(team, rows, head, projected);
      Index at = 0;
      for (; at + kStrip <= width; at += kStrip) {
        advance<kStripVectors>(team, tokens, rows, head, at, kLanes);
      }
      for (; at < width; at += kLanes) advance<1>(team, tokens, rows, head, at, width - at);
      for (Index i = rows.first; i < rows.last; ++i) {
        float* read = row<float>(mixed_, i) + columns_.value(head).channel;
        float* z =
            load_row(own_row(staging_, team), elements(projected, i) + columns_.z(head), width);
        swiglu(z, rms_norm(read, delta_.norm, call_.qk_eps), width, __builtin_inff());
        store_row(elements(out, i) + head * width, z, width);
      }
    });
  }

 private:
  static constexpr int kStripVectors = kTileTokens, kStrip = kStripVectors * kLanes;

  // Some columns of a state.
  struct Strip {
    float* data;
    Index stride;
  };

  void find_gates(const Team& team, Range rows, Index head, const Matrix& projected) const {
    const float rate = __builtin_expf(element_of(elements(delta_.a_log, 0) + head));
    const float bias = element_of(elements(delta_.dt_bias, 0) + head);
    for (Index i = rows.first; i < rows.last; ++i) {
      const float a = element_of(elements(projected, i) + columns_.a(head));
      own_row(decays_, team)[i] = exponential(splat(-rate * softplus(a + bias)))[0];
      own_row(betas_, team)[i] = sigmoid(element_of(elements(projected, i) + columns_.b(head)));
    }
  }

  // Takes kVectors of columns from `column` through the tokens, and replaces their values in
  // `mixed_` by what the queries read. A single vector may have only `count` columns.
  template <int kVectors>
  NEVER_INLINE void advance(const Team& team, Range tokens, Range rows, Index head, Index column,
                            Index count) const {
    const Index key_dim = delta_.key_dim, key_head = columns_.key_head(head);
    const Index n = kVectors > 1 ? kLanes : count;
    const Strip own{own_row(strips_, team), kVectors * kLanes};
    const auto strip_of = [&](const Cache& state) {
      if (!state) return own;
      return Strip{static_cast<float*>(state.data) + head * state.token_stride + column,
                   state.head_stride};
    };
    const float* keys = row<float>(mixed_, 0) + columns_.key(key_head).channel;
    const float* queries = row<float>(mixed_, 0) + columns_.query(key_head).channel;
    float* values = row<float>(mixed_, 0) + columns_.value(head).channel + column;

    Strip from = strip_of(states_.before(tokens.first));
    if (from.data == own.data) set(own.data, key_dim * own.stride, 0);
    Vec recalled[kVectors] = {};
    for (Index r = 0; r < key_dim; ++r) {
      const float key = keys[rows.first * mixed_.stride + r];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        recalled[v] += key * load(from.data + r * from.stride + v * kLanes, n);
      }
    }
    for (Index i = rows.first; i < rows.last; ++i) {
      const Strip to = strip_of(states_.after(tokens.first + i - rows.first));
      const float decay = own_row(decays_, team)[i], beta = own_row(betas_, team)[i];
      const float *key = keys + i * mixed_.stride, *query = queries + i * mixed_.stride;
      const float* next_key = i + 1 < rows.last ? key + mixed_.stride : key;
      float* value = values + i * mixed_.stride;
      Vec correction[kVectors], read[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        correction[v] = (load(value + v * kLanes, n) - decay * recalled[v]) * beta;
        read[v] = recalled[v] = Vec{};
      }
      for (Index r = 0; r < key_dim; ++r) {
        const float k = key[r], q = query[r], next = next_key[r];
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          const Vec state =
              load(from.data + r * from.stride + v * kLanes, n) * decay + k * correction[v];
          store(to.data + r * to.stride + v * kLanes, state, n);
          read[v] += q * state;
          recalled[v] += next * state;
        }
      }
      const float scale = 1 / __builtin_sqrtf(key_dim);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) store(value + v * kLanes, read[v] * scale, n);
      from = to;
    }
  }

  const Call& call_;
  const DeltaArguments& delta_;
  const DeltaColumns columns_;
  const Convolution convolution_;
  const States states_;
  const Matrix mixed_;                              // [chunk, channels]
  const Matrix decays_, betas_, strips_, staging_;  // for each thread
};

}  // namespace
}  // namespace torch_pypto
