// The product for many tokens, where arithmetic is a limit as well as memory. It serves every
// format, in one of three types: fp32, int8, and bf16 where the processor multiplies that.
//
// A vector holds a quad, 16 bytes, of each of a few tokens, and meets one quad of a weight row,
// repeated. Weights that are not of the type are decoded first, once for all the tokens.
#pragma once

#include "products/panel.h"

namespace torch_pypto {
namespace {

constexpr int kGemmRows = 6, kGemmVectors = kTileTokens;
constexpr Index kOneTileTokens = kGemmVectors * kVectorTokens;
constexpr Index kBandTokens = 16;  // a slice of them stays in L1 while the rows pass
constexpr Index kMostInOneBand = 2 * kBandTokens;
constexpr Index kSliceBytes = 2 << 10;  // of a row
constexpr Index kOneBandSliceBytes = 2 * kSliceBytes;
constexpr Index kSliceRows = 8 * kGemmRows;

struct alignas(kCacheLine) DecodedRow {
  char bytes[kOneBandSliceBytes +
             kCacheLine];  // the spare line keeps rows out of each other's cache sets
};

// Fills a row of `to` for each of `rows`, and the rest of its last line with finite numbers.
using Decoder = void(const Weight&, Range rows, Range columns, DecodedRow* to);

// What a tile prefetches of kGemmRows rows: a line of each at every step.
struct Ahead {
  bool is_for_one_use;
  std::uintptr_t address;
  Index stride;
  Index pace;  // by which each step moves it
};

// out[tokens, rows] = x @ weights.T, over so many cache lines of a row. Strides are in bytes.
struct GemmTile {
  const char* weights;
  Index weights_stride, rows, lines;
  const char *x, *last_x;  // the last vector may have fewer tokens, and so a pitch of its own
  Index x_stride, last_pitch, tokens;
  char* out;
  Index out_stride;
  bool adds;  // to what `out` holds
  Ahead ahead;
};

// Writes the sums of a vector's first `count` tokens, and moves `to` past them.
template <class Sum>
ALWAYS_INLINE void store_sums(const GemmTile& tile, Index count, char*& to,
                              const Sum (&sums)[kGemmRows]) {
  using Number = decltype(+sums[0][0]);
  typedef Number Four __attribute__((vector_size(16)));
  const auto& [a, b, c, d, e, f] = sums;
  const Index stride = tile.out_stride;
  const bool adds = tile.adds;
  Four totals[2][kVectorTokens];
  write(totals[0], sum_quads(a, b, c, d));
  write(totals[1], sum_quads(e, f, e, f));
#pragma GCC unroll 4
  for (Index i = 0; i < kVectorTokens; ++i, to += stride) {
    if (i == count) break;
    Four low = totals[0][i], high = totals[1][i];
    if (adds) low += read<Four>(to), high += Four(Longs{read<std::int64_t>(to + 16)});
    write(to, low);
    write(to + 16, Longs(high)[0]);
  }
}

// Weights that are Stored in a narrower type are widened on the way. `lines` counts them widened.
template <class T, int kVectors, class Stored = T>
NEVER_INLINE void gemm_tile(const GemmTile& tile) {
  constexpr int kGrowth = sizeof(T) / sizeof(Stored);
  constexpr int kStep = kGrowth > 1 ? sizeof(Block<Stored>) : kCacheLine;  // in bytes
  for (Index i = 0; i < tile.tokens; ++i) {
    prefetch<Level::kL1>(std::uintptr_t(tile.out) + i * tile.out_stride + 4 * kGemmRows - 1, 1);
  }
  using Sum = typename Block<T>::Sum;
  Sum sums[kVectors][kGemmRows];
#pragma GCC unroll 32
  for (int i = 0; i < kVectors * kGemmRows; ++i) sums[i / kGemmRows][i % kGemmRows] = Sum{};
  const char* rows[kGemmRows];
#pragma GCC unroll 8
  for (int r = 0; r < kGemmRows; ++r) {
    rows[r] = tile.weights + smaller<Index>(r, tile.rows - 1) * tile.weights_stride;
  }
  const char *x = tile.x, *last_x = tile.last_x;
  std::uintptr_t ahead = tile.ahead.address;
  for (Index at = 0; at < tile.lines * kCacheLine; ahead += tile.ahead.pace * kStep / kCacheLine) {
    std::uintptr_t next = ahead;
#pragma GCC unroll 8
    for (int r = 0; r < kGemmRows; ++r, next += tile.ahead.stride) {
      tile.ahead.is_for_one_use ? prefetch<Level::kOnlyL1>(next, 1) : prefetch(next, 1);
    }
    Quad widened[kGemmRows][kStep / sizeof(Quad)];
    if constexpr (kGrowth > 1) {
#pragma GCC unroll 8
      for (int r = 0; r < kGemmRows; ++r) {
        write(widened[r], widen(reinterpret_cast<const Stored*>(rows[r] + at / kGrowth)));
      }
      asm("" : "+m"(widened));  // from memory, a load repeats a quad
    }
#pragma GCC unroll 4
    for (std::size_t quad = 0; quad < kStep / sizeof(Quad); ++quad, at += sizeof(Quad)) {
      Vec lanes[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        lanes[v] = in_register(read<Vec>(v == kVectors - 1 ? last_x : x + v * tile.x_stride));
      }
      x += sizeof(Vec), last_x += tile.last_pitch;
#pragma GCC unroll 8
      for (int r = 0; r < kGemmRows; ++r) {
        const Vec factor = repeat(kGrowth > 1 ? widened[r][quad] : read<Quad>(rows[r] + at));
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          sums[v][r] = Block<T>::add_products(factor, lanes[v], sums[v][r]);
        }
      }
    }
  }
  char* to = tile.out;
  const Index left = tile.tokens - (kVectors - 1) * kVectorTokens;
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v)
    store_sums(tile, v < kVectors - 1 ? kVectorTokens : left, to, sums[v]);
}

// A type's tiles, by their count of vectors less one.
struct GemmType {
  Index size;
  void (*tiles[4])(const GemmTile&);
};

template <class T, class Stored = T>
constexpr GemmType kGemm{
    sizeof(T),
    {gemm_tile<T, 1, Stored>, gemm_tile<T, 2, Stored>,
     gemm_tile<T, smaller(3, kGemmVectors), Stored>, gemm_tile<T, kGemmVectors, Stored>}};

// A tile always writes kGemmRows results for a token, so one with fewer rows is given other room.
NEVER_INLINE void run_short_tile(void (*run)(const GemmTile&), const GemmTile& tile) {
  float room[kOneTileTokens][kGemmRows] = {};
  GemmTile moved = tile;
  moved.out = reinterpret_cast<char*>(room), moved.out_stride = sizeof *room;
  for (Index i = 0; tile.adds && i < tile.tokens; ++i) {
    __builtin_memcpy(room[i], tile.out + i * tile.out_stride, tile.rows * sizeof(float));
  }
  run(moved);
  for (Index i = 0; i < tile.tokens; ++i) {
    __builtin_memcpy(tile.out + i * tile.out_stride, room[i], tile.rows * sizeof(float));
  }
}

// Walks a panel. `decode` is null for weights that are multiplied where they lie.
class Gemm {
 public:
  Gemm(const Panel& panel, const GemmType& type, Decoder* decode)
      : panel_(panel),
        weight_(panel.weight),
        type_(type),
        decode_(decode),
        stride_(weight_.values.stride * size_of(weight_.values.dtype)),
        bits_(8 * weight_.values.cols * size_of(weight_.values.dtype) / weight_.inputs),
        is_one_band_(panel.tokens <= kMostInOneBand),
        is_for_one_use_(is_one_band_ && prefetch_for_one_use().level == Level::kOnlyL1) {}

  NEVER_INLINE void run() const {
    const Range all = panel_.rows_together();
    const Index height = is_one_band_ ? kGemmRows : kSliceRows, inputs = weight_.inputs;
    const Index slices =
        decode_ || !is_one_band_
            ? ceil_div(inputs * type_.size, is_one_band_ ? kOneBandSliceBytes : kSliceBytes)
            : 1;
    const Index width = ceil_div(inputs, slices * kPaddedColumns) * kPaddedColumns;
    for (Index first = all.first; first < all.last; first += height) {
      in_chunks(inputs, width, [&](Range columns) {
        const Range rows{first, smaller(first + height, all.last)};
        const bool is_last = columns.last == inputs;
        run_slice(rows, columns, is_last ? rows.size() * stride_ : columns.last * bits_ / 8,
                  (is_last ? smaller(width, inputs) : smaller(width, inputs - columns.last)));
      });
    }
  }

 private:
  // Meanwhile the tiles prefetch the next slice at an even pace. It starts `next` bytes after the
  // start of this one's first row.
  ALWAYS_INLINE void run_slice(Range rows, Range columns, Index next, Index next_columns) const {
    DecodedRow decoded[kSliceRows];
    const Activations& x = panel_.x;
    const Index tokens = panel_.tokens, band = is_one_band_ ? tokens : kBandTokens;
    const Index quads = columns.first * type_.size / sizeof(Quad);
    GemmTile tile;
    tile.weights_stride = decode_ ? sizeof(DecodedRow) : stride_;
    // Neither a widened Block nor Eighths are in order, so they are taken whole.
    const Index unit = x.packing == Packing::kEighths ? kSpanColumns : decode_ ? kBlock : 1;
    const Index whole = ceil_div(columns.size(), unit) * unit;
    tile.lines = ceil_div(whole * type_.size, kCacheLine);
    tile.x_stride = kVectorTokens * x.row_bytes;
    tile.out_stride = panel_.out.stride * sizeof(float);
    tile.adds = columns.first > 0;
    const Index passes = ceil_div(tokens, kOneTileTokens);
    const Index pace = ceil_div(next_columns * bits_ / 8, passes * tile.lines);
    in_chunks(tokens, band, [&](Range some) {
      for (Index first = rows.first; first < rows.last; first += kGemmRows) {
        const char* stored = static_cast<const char*>(weight_.values.data) + first * stride_;
        DecodedRow* own = decoded + (first - rows.first);
        tile.rows = smaller<Index>(kGemmRows, rows.last - first);
        if (decode_ && some.first == 0) decode_(weight_, {first, first + tile.rows}, columns, own);
        tile.weights = decode_ ? own->bytes : stored + columns.first * type_.size;
        Index pass = some.first / kOneTileTokens;
        for (Index token = some.first; token < some.last; token += tile.tokens, ++pass) {
          // A tile of one vector waits for its own sums, so it is avoided.
          const Index left = ceil_div(some.last - token, kVectorTokens);
          const Index vectors =
              smaller<Index>(left, kGemmVectors - (kGemmVectors > 2 && left == kGemmVectors + 1));
          const Index last = token + (vectors - 1) * kVectorTokens;
          tile.tokens = smaller(vectors * kVectorTokens, some.last - token);
          tile.x = x.start(token) + quads * sizeof(Vec);
          tile.last_pitch = x.pitch(last);
          tile.last_x = x.start(last) + quads * tile.last_pitch;
          tile.out = reinterpret_cast<char*>(row<float>(panel_.out, token) + first);
          tile.ahead = {is_for_one_use_, std::uintptr_t(stored) + next + pass * tile.lines * pace,
                        stride_, pace};
          const auto run = type_.tiles[vectors - 1];
          tile.rows == kGemmRows ? run(tile) : run_short_tile(run, tile);
        }
      }
    });
  }

  const Panel& panel_;
  const Weight& weight_;
  const GemmType& type_;
  Decoder* const decode_;
  const Index stride_, bits_;  // bytes from row to row, and the bits of a weight, as stored
  const bool is_one_band_, is_for_one_use_;
};

// The Decoder of weights that are stored one to an element. It leaves them as Blocks.
template <class T>
void convert_rows(const Weight& weight, Range rows, Range columns, DecodedRow* to) {
  constexpr Index kCount = Block<T>::kSize;
  const Index width = columns.size();
  for (Index r = rows.first; r < rows.last; ++r, ++to) {
    const T* from = row<T>(weight.values, r) + columns.first;
    Block<T>* block = reinterpret_cast<Block<T>*>(to->bytes);
    Index at = 0;
#pragma GCC unroll 4
    for (; at + kCount <= width; at += kCount) *block++ = Block<T>::from(from + at);
    if (at < width) *block++ = Block<T>::from(Tail<T>(from + at, width - at).elements);
    while (std::uintptr_t(block) % kCacheLine) *block++ = Block<T>{};
  }
}

// For weights whose elements are of the type that is multiplied.
template <class T>
void multiply_as_stored(const Panel& panel, bool needs_converting = false) {
  needs_converting |= panel.weight.inputs * sizeof(T) % kCacheLine != 0;
  Gemm(panel, kGemm<T>, needs_converting ? convert_rows<T> : nullptr).run();
}

}  // namespace
}  // namespace torch_pypto
