// Between global memory and a core. A transfer has the global tensor's rows, whatever the tile's.

#include "tiles.h"

namespace pto {
namespace {

// Calls `move(the global row, the tile's row)` for rows of so many bytes.
template <class Move>
void each_row(const AnyGlobal& global, Index bytes, bool writes, Move move) {
  if (global.layout != Layout::ND) unwritten("a global tensor that is not ND");
  const auto &shape = global.shape.at, &stride = global.stride.at;
  if (shape[3] <= 0 || bytes <= 0) return;
  const Index size = global.element_bytes, step = stride[3] * size;
  Index row = 0;
  for (Index i = 0; i < shape[0]; ++i) {
    for (Index j = 0; j < shape[1]; ++j) {
      for (Index k = 0; k < shape[2]; ++k) {
        char* first = global.address + (i * stride[0] + j * stride[1] + k * stride[2]) * size;
        core::check_access({first, bytes, shape[3], step, writes});
        for (Index n = 0; n < shape[3]; ++n) move(first + n * step, row++);
      }
    }
  }
}

void copy_rows(In tile, const AnyGlobal& global, bool storing) {
  const auto& shape = global.shape.at;
  const Index rows = shape[0] * shape[1] * shape[2] * shape[3];
  const Index bytes = tile.valid_columns * tile.element_bytes;
  const Index stride = tile.columns * tile.element_bytes;
  if (rows <= 0 || bytes <= 0) return;
  require(tile.element_bytes == global.element_bytes, "a transfer between types of two sizes");
  require(tile.valid_columns == shape[4], "a transfer whose two sides differ in width");
  require(stride % kBlock == 0 && bytes <= stride, "a transfer's rows do not fit the tile's");
  require(tile.memory == TileType::Vec ? shape[3] < 4096 : bytes % kBlock == 0,
          "a transfer that the A2 cannot make");
  char* first = bytes_of(tile, (rows - 1) * stride + bytes);
  each_row(global, bytes, storing, [&](char* outside, Index row) {
    char* inside = first + row * stride;
    std::memcpy(storing ? outside : inside, storing ? inside : outside, bytes);
  });
}

// In L1, all rows' first blocks come before their second ones. A last block is filled with zeros.
void load_fractals(In tile, const AnyGlobal& global) {
  const Index rows = global.shape.at[3], bytes = global.shape.at[4] * tile.element_bytes;
  if (rows <= 0 || bytes <= 0) return;
  require(rows <= 16384 && global.stride.at[3] <= 65535, "a load beyond the limits of ND to NZ");
  char* first = bytes_of(tile, ((bytes - 1) / kBlock * tile.rows + rows) * kBlock);
  each_row(global, bytes, false, [&](const char* from, Index row) {
    char* to = first + row * kBlock;
    Index at = 0;
    for (; at + kBlock <= bytes; at += kBlock) std::memcpy(to + at * tile.rows, from + at, kBlock);
    if (at == bytes) return;
    std::memset(to + at * tile.rows, 0, kBlock);
    std::memcpy(to + at * tile.rows, from + at, bytes - at);
  });
}

template <class Sum, class Stored>
void store_sums(const AnyGlobal& global, In tile) {
  const Index columns = tile.valid_columns, height = round_up(tile.valid_rows, kFractal);
  const auto* sums =
      reinterpret_cast<Sum*>(bytes_of(tile, height * round_up(columns, kFractal) * sizeof(Sum)));
  each_row(global, columns * sizeof(Stored), true, [&](char* to, Index row) {
    for (Index n = 0; n < columns; ++n) {
      const Sum sum = sums[(n / kFractal * height + row) * kFractal + n % kFractal];
      reinterpret_cast<Stored*>(to)[n] = static_cast<Stored>(sum);
    }
  });
}

bool is_plain(In tile) {
  return tile.blocks == BLayout::RowMajor && tile.fractals == SLayout::NoneBox &&
         (tile.memory == TileType::Vec || tile.memory == TileType::Mat);
}

}  // namespace

void TLOAD(In to, const AnyGlobal& from) {
  if (is_plain(to)) return copy_rows(to, from, false);
  if (to.memory != TileType::Mat || to.fractals != SLayout::RowMajor) unwritten("this TLOAD");
  load_fractals(to, from);
}

void store(const AnyGlobal& to, In from) {
  if (is_plain(from)) return copy_rows(from, to, true);
  if (from.memory != TileType::Acc || from.compact != CompactMode::Normal) unwritten("this TSTORE");
  if (from.element == Element::i32) {
    return with_type<std::int32_t>(
        to.element, "TSTORE", [&](auto x) { store_sums<std::int32_t, decltype(x)>(to, from); });
  }
  with_type<float, half, bfloat16_t>(to.element, "TSTORE",
                                     [&](auto x) { store_sums<float, decltype(x)>(to, from); });
}

}  // namespace pto
