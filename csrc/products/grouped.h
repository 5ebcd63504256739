// The product of codes that have a scale for each group of a row, with activations in fp32.
#pragma once

#include "products/codes.h"
#include "products/panel.h"
#include "vectors/rows.h"

namespace torch_pypto {
namespace {

constexpr Index kLeastGroup = 16;  // every group is a multiple of it

// take(r, column, kLanes weights of `rows[r]` from that column), along `columns` of a tile's rows.
template <class Codes, class Take>
ALWAYS_INLINE void decode(const Weight& weight, const Index (&rows)[kTileRows], Range columns,
                          Prefetch next, Take take) {
  constexpr Index kPerByte = 8 / Codes::kBits, kNumbers = 1 + Codes::kHasZero;  // of a group
  constexpr Index kHeldGroups = 128;
  const Index size = weight.inputs * kNumbers / weight.scale.cols;
  const Index last_group = ceil_div(columns.last, size);
  const Byte* bytes[kTileRows];
  for (int r = 0; r < kTileRows; ++r) bytes[r] = row<Byte>(weight.values, rows[r]);
  std::size_t at = columns.first;
  for (Index group = columns.first / size; group < last_group;) {
    const Index held = smaller(kHeldGroups, last_group - group) * kNumbers;
    float numbers[kTileRows][kHeldGroups * kNumbers];
    for (int r = 0; r < kTileRows; ++r) {
      const Elements scales = elements(weight.scale, rows[r]) + group * kNumbers;
      load_row(numbers[r], scales, held);
      prefetch_row(scales + weight.scale.stride, held);
    }
    for (Index i = 0; i < held; i += kNumbers) {
      const Codes codes[kTileRows] = {Codes(numbers[0] + i), Codes(numbers[1] + i),
                                      Codes(numbers[2] + i), Codes(numbers[3] + i)};
      const std::size_t end = smaller(++group * size, columns.last);
      do {
        if (at % (kCacheLine * kPerByte) == 0) {
          for (const Byte* from : bytes) {
            prefetch(next.level, std::uintptr_t(from) + at / kPerByte + next.bytes, kCacheLine);
          }
        }
#pragma GCC unroll 4
        for (Index lane = 0; lane < kLeastGroup; lane += kLanes) {
#pragma GCC unroll 4
          for (int r = 0; r < kTileRows; ++r) {
            take(r, at + lane, codes[r](bytes[r] + at / kPerByte + lane / kPerByte));
          }
        }
      } while ((at += kLeastGroup) < end);
    }
  }
}

// For a token or two, weights go from their codes to the sums in registers. A tile takes one row
// from each quarter, so that each is a stream of memory.
template <class Codes, int kTokens>
NEVER_INLINE void multiply_codes(const Panel& panel) {
  const Index quarter = ceil_div(panel.rows.size(), kTileRows), stride = panel.x.stride * kBlock;
  const float* x = static_cast<const float*>(panel.x.blocks);
  const Prefetch next = prefetch_for_one_use();
  for (Index step = panel.steps.first; step < panel.steps.last; ++step) {
    Index rows[kTileRows];
    for (int r = 0; r < kTileRows; ++r) {
      rows[r] = smaller(panel.rows.first + r * quarter + step, panel.rows.last - 1);
    }
    Vec sums[kTokens][kTileRows] = {};
    decode<Codes>(panel.weight, rows, {0, panel.weight.inputs}, next,
                  [&](int r, Index at, Vec weights) __attribute__((always_inline)) {
#pragma GCC unroll 2
                    for (int t = 0; t < kTokens; ++t) {
                      sums[t][r] += weights * load(x + t * stride + at);
                    }
                  });
#pragma GCC unroll 2
    for (int t = 0; t < kTokens; ++t) {
      const Quad totals = sum_each(sums[t][0], sums[t][1], sums[t][2], sums[t][3]);
      for (int r = 0; r < kTileRows; ++r) row<float>(panel.out, t)[rows[r]] = totals[r];
    }
  }
}

// For more tokens, so much of a weight is decoded at a time. It stays in L1 while they pass.
constexpr Index kDecodedRows = 2 * kTileRows, kDecodedColumns = 512;
using DecodedRow = float[kDecodedColumns];

// Fills kTileRows rows of `to`. If `rows` has fewer, its last one is repeated.
template <class Codes>
NEVER_INLINE void decode_tile(const Weight& weight, Range rows, Range columns, Index bytes_ahead,
                              DecodedRow* to) {
  Index index[kTileRows];
  for (int r = 0; r < kTileRows; ++r) index[r] = smaller(rows.first + r, rows.last - 1);
  decode<Codes>(weight, index, columns, {Level::kL2, bytes_ahead},
                [=](int r, Index at, Vec weights) __attribute__((always_inline)) {
                  store(to[r] + (at - columns.first), weights);
                });
}

// Adds the product of some decoded rows and columns to the panel's results.
NEVER_INLINE void add_decoded(const Panel& panel, const DecodedRow* decoded, Range rows,
                              Range columns) {
  const Packed<float> x{static_cast<Block<float>*>(panel.x.blocks) + columns.first / kBlock,
                        panel.x.stride};
  const Matrix out = panel.out;
  for (Index token = 0; token < panel.tokens; token += kTileTokens) {
    for (Index first = rows.first; first < rows.last; first += kTileRows) {
      const DecodedRow* from = decoded + (first - rows.first);
      const float* const tile_rows[kTileRows] = {from[0], from[1], from[2], from[3]};
      tiles(
          tile_rows, columns.size(), x, token, smaller(token + kTileTokens, panel.tokens), [] {},
          [&](Index t, Quad sums) __attribute__((always_inline)) {
            float* to = row<float>(out, t) + first;
            if (first + kTileRows <= rows.last) return write(to, read<Quad>(to) + sums);
            for (Index r = 0; r < rows.last - first; ++r) to[r] += sums[r];
          });
    }
  }
}

// Columns are the outer loop, so that their activations stay in L2 for all the panel's rows.
NEVER_INLINE void multiply_decoded(const Panel& panel, decltype(decode_tile<Fp8>)* decode_tile) {
  const Weight& weight = panel.weight;
  const Range all = panel.rows_together();
  if (all.size() <= 0) return;
  for (Index t = 0; t < panel.tokens; ++t) set(row<float>(panel.out, t) + all.first, all.size(), 0);
  const Index per_byte = weight.inputs / weight.values.cols;
  alignas(kCacheLine) DecodedRow decoded[kDecodedRows];
  in_chunks(weight.inputs, kDecodedColumns, [&](Range columns) {
    // To these rows' next columns, or else to the first ones of the next panel.
    const Index ahead = columns.last < weight.inputs
                            ? kDecodedColumns / per_byte
                            : all.size() * weight.values.stride - columns.first / per_byte;
    for (Index first = all.first; first < all.last; first += kDecodedRows) {
      const Range rows{first, smaller(first + kDecodedRows, all.last)};
      for (Index r = 0; r < rows.size(); r += kTileRows) {
        decode_tile(weight, {first + r, rows.last}, columns, ahead, decoded + r);
      }
      add_decoded(panel, decoded, rows, columns);
    }
  });
}

template <class Codes>
void multiply_grouped(const Panel& panel) {
  if (panel.tokens == 1) return multiply_codes<Codes, 1>(panel);
  if (panel.tokens == 2) return multiply_codes<Codes, 2>(panel);
  multiply_decoded(panel, decode_tile<Codes>);
}

}  // namespace
}  // namespace torch_pypto
