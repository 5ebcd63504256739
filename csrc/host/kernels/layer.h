// The stages of a decoder layer, walked by one team of threads.
#pragma once

#include "attention.h"
#include "pointwise.h"
#include "project.h"

namespace torch_pypto {
namespace {

constexpr Index kChunkTokens = 256;  // bounds the scratch memory of a long prefill
constexpr Index kHeadChunkBytes = 32 << 20;

template <class T>
class Layer {
 public:
  Layer(const Call& call, int threads, Arena& arena)
      : call_(call),
        chunk_(chunk_for(call)),
        q_(product(call.q, arena)),
        k_(product(call.k, arena)),
        v_(product(call.v, arena)),
        o_(product(call.o, arena)),
        gate_(product(call.gate, arena)),
        up_(product(call.up, arena)),
        down_(product(call.down, arena)),
        head_(product(call.head, arena)),
        query_(call.query ? call.query : between_stages(arena)),
        attended_(call.attended ? call.attended : between_stages(arena)),
        attention_(call, call.paging.lengths ? chunk_ : 0, threads, arena) {
    const Index widest =
        larger(call.hidden.cols, larger(call.o.weight.cols, call.down.weight.cols));
    packed_ = arena.take<Block<T>>(chunk_ * Packed<T>::stride_for(widest));
    codes_ = arena.take<Block<Int8>>(chunk_ * Packed<Int8>::stride_for(widest));
    headers_ = arena.take<Packed<Int8>::Header>(chunk_);
    staging_ = arena.matrix<float>(threads, widest);
  }

  void run(Team& team) const {
    // A token may see later tokens of the same call, so the whole cache is written first.
    for (Index first = 0; call_.q.weight && first < call_.tokens; first += chunk_) {
      qkv_rope_cache(team, chunk_from(first));
    }
    for (Index first = 0; first < call_.tokens; first += chunk_) {
      if (call_.paging.lengths) attention_.run(team, chunk_from(first), query_, attended_);
      if (call_.o.weight) output_mlp(team, chunk_from(first));
      if (call_.head.weight) lm_head(team, chunk_from(first));
    }
  }

 private:
  static Index chunk_for(const Call& call) {
    const Index logits = larger<Index>(call.head.weight.rows, 1) * sizeof(float);
    return smaller(call.tokens, smaller(kChunkTokens, ceil_div(kHeadChunkBytes, logits)));
  }

  Product product(const Projection& projection, Arena& arena) const {
    return {projection,
            arena.matrix<float>(projection.weight ? chunk_ : 0, projection.weight.rows)};
  }

  Matrix between_stages(Arena& arena) const {
    return arena.matrix<T>(call_.q.weight && call_.o.weight ? call_.tokens : 0,
                           call_.heads * call_.head_dim);
  }

  Range chunk_from(Index first) const { return {first, smaller(first + chunk_, call_.tokens)}; }

  // Runs projections of one input, of which pack(x, i) fills row i, for each token of the chunk.
  template <int kCount, class Pack>
  void multiply(Team& team, Range tokens, const Product (&products)[kCount], Pack pack) const {
    const Index width = products[0].projection.weight.cols;
    Input<T> x{{nullptr, Packed<T>::stride_for(width)},
               {nullptr, Packed<Int8>::stride_for(width), headers_},
               row<float>(staging_, team.rank())};
    for (const Product& product : products) {
      if (product.projection.scale) {
        x.codes.blocks = codes_;
      } else {
        x.floats.blocks = packed_;
      }
    }
    team.split(tokens.size(), [&](Index i) { pack(x, i); });
    project(team, products, x, tokens.size());
  }

  auto normed_hidden(Range tokens, const Norm& norm) const {
    return [this, tokens, &norm](const Input<T>& x, Index i) {
      const T* hidden = row<T>(call_.hidden, tokens.first + i);
      if (!norm) return x.copy(i, hidden, call_.hidden.cols);
      x.fill(i, call_.hidden.cols, rms_norm<T>(hidden, norm, call_.eps));
    };
  }

  // One head of a projection, with its bias, in fp32.
  float* head(const Product& product, Index i, Index index) const {
    const Index start = index * call_.head_dim;
    float* x = row<float>(product.out, i) + start;
    if (product.projection.bias) {
      fill(x, call_.head_dim,
           [&](Index at, Index n) { return result<T>(product, i, start + at, n); });
    }
    return x;
  }

  float* norm_and_rotate(float* x, const Norm& norm, Index token) const {
    if (norm) fill(x, call_.head_dim, rms_norm<T>(x, norm, call_.qk_eps));
    const auto rotate = call_.interleaved ? rotate_neighbours : rotate_halves;
    rotate(x, row<float>(call_.cos, token), row<float>(call_.sin, token), call_.head_dim);
    return x;
  }

  void store_head(T* to, const float* x) const {
    fill(to, call_.head_dim, [&](Index at, Index n) { return load(x + at, n); });
  }

  T* slot_in(const Cache& cache, Index slot, Index index) const {
    const Index page = slot / call_.paging.page_size, offset = slot % call_.paging.page_size;
    return static_cast<T*>(cache.data) + page * cache.page_stride + offset * cache.token_stride +
           index * cache.head_stride;
  }

  void qkv_rope_cache(Team& team, Range tokens) const {
    multiply(team, tokens, {q_, k_, v_}, normed_hidden(tokens, call_.attn_norm));
    const Index group = call_.heads / call_.kv_heads;
    team.split(tokens.size() * call_.kv_heads, [&](Index item) {
      const Index i = item / call_.kv_heads, kv = item % call_.kv_heads, token = tokens.first + i;
      for (Index index = kv * group; index < (kv + 1) * group; ++index) {
        store_head(row<T>(query_, token) + index * call_.head_dim,
                   norm_and_rotate(head(q_, i, index), call_.q_norm, token));
      }
      const Index slot = call_.paging.slots[token];
      if (slot < 0) return;
      store_head(slot_in(call_.keys, slot, kv),
                 norm_and_rotate(head(k_, i, kv), call_.k_norm, token));
      store_head(slot_in(call_.values, slot, kv), head(v_, i, kv));
    });
  }

  void output_mlp(Team& team, Range tokens) const {
    const Index width = call_.hidden.cols, heads = call_.o.weight.cols,
                inner = call_.down.weight.cols;
    multiply(team, tokens, {o_}, [&](const Input<T>& x, Index i) {
      x.copy(i, row<T>(attended_, tokens.first + i), heads);
    });

    multiply(team, tokens, {gate_, up_}, [&](const Input<T>& x, Index i) {
      const T* hidden = row<T>(call_.hidden, tokens.first + i);
      float* residual = row<float>(o_.out, i);
      fill(residual, width,
           [&](Index at, Index n) { return result<T>(o_, i, at, n) + load(hidden + at, n); });
      x.fill(i, width, rms_norm<T>(residual, call_.mlp_norm, call_.eps));
    });

    multiply(team, tokens, {down_}, [&](const Input<T>& x, Index i) {
      x.fill(i, inner, [&](Index at, Index n) {
        return swiglu(result<T>(gate_, i, at, n), result<T>(up_, i, at, n));
      });
    });

    team.split(tokens.size(), [&](Index i) {
      fill(row<T>(call_.out, tokens.first + i), width, [&](Index at, Index n) {
        return result<T>(down_, i, at, n) + load(row<float>(o_.out, i) + at, n);
      });
    });
  }

  void lm_head(Team& team, Range tokens) const {
    multiply(team, tokens, {head_}, normed_hidden(tokens, call_.final_norm));
    team.split(tokens.size(), [&](Index i) {
      const auto value = [&](Index at, Index n) { return result<T>(head_, i, at, n); };
      if (call_.out_is_fp32) {
        fill(row<float>(call_.out, tokens.first + i), call_.out.cols, value);
      } else {
        fill(row<T>(call_.out, tokens.first + i), call_.out.cols, value);
      }
    });
  }

  const Call& call_;
  const Index chunk_;
  const Product q_, k_, v_, o_, gate_, up_, down_, head_;
  const Matrix query_, attended_;
  const Attention<T> attention_;
  Block<T>* packed_;
  Block<Int8>* codes_;
  Packed<Int8>::Header* headers_;
  Matrix staging_;
};

template <class T>
void run_as(const Call& call, int threads) {
  Arena measure;
  Layer<T>(call, threads, measure);
  measure.take<Team::Progress>(threads);
  Arena arena(scratch_memory(measure.used()));
  const Layer<T> layer(call, threads, arena);
  Team::Progress* progress = arena.take<Team::Progress>(threads);
  for (int rank = 0; rank < threads; ++rank) progress[rank] = {};
#pragma omp parallel num_threads(threads)
  {
    Team team(progress);
    layer.run(team);
  }
}

void run(const Call& call, int threads) {
  switch (call.dtype) {
    case Dtype::kFloat32:
      return run_as<float>(call, threads);
    case Dtype::kBFloat16:
      return run_as<BFloat16>(call, threads);
    case Dtype::kFloat16:
      return run_as<Float16>(call, threads);
  }
}

}  // namespace
}  // namespace torch_pypto
