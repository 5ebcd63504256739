// How the instructions reach a tile's elements.

#pragma once

#include <algorithm>

#include "core.h"
#include "pto/pto-inst.hpp"

namespace pto {

using Index = std::int64_t;

constexpr Index kBlock = 32;    // bytes
constexpr Index kFractal = 16;  // rows

constexpr Index round_up(Index n, Index step) { return (n + step - 1) / step * step; }

inline void require(bool holds, const char* rule) {
  if (!holds) throw core::Fault(rule);
}

// The tile's first `bytes`, which must lie within its memory.
char* bytes_of(In tile, Index bytes);

inline bool is_empty(In tile) { return tile.valid_rows <= 0 || tile.valid_columns <= 0; }

// A row-major tile in the unified buffer, of which so many rows and columns will be touched.
template <class T>
class Rows {
 public:
  Rows(In tile, Index rows, Index columns) : stride_(tile.columns) {
    require(tile.memory == TileType::Vec && tile.element_bytes == sizeof(T), "not a vector tile");
    if (tile.blocks != BLayout::RowMajor) unwritten("a column-major vector tile");
    require(stride_ * sizeof(T) % kBlock == 0, "a vector tile's rows are not whole blocks");
    require(rows <= 1 || columns <= stride_, "more columns than a vector tile has");
    first_ = reinterpret_cast<T*>(bytes_of(tile, ((rows - 1) * stride_ + columns) * sizeof(T)));
  }
  Rows(In tile, In like) : Rows(tile, like.valid_rows, like.valid_columns) {}
  explicit Rows(In tile) : Rows(tile, tile) {}

  T* operator[](Index row) const { return first_ + row * stride_; }

 private:
  T* first_;
  Index stride_;
};

// What an instruction leaves in its scratch tile is not specified.
inline void spoil(In scratch) {
  const Index bytes = scratch.valid_rows * scratch.valid_columns * scratch.element_bytes;
  std::memset(bytes_of(scratch, bytes), 0xff, bytes);
}

// Calls `use` with a value of the element's type, which must be one of `Types`.
template <class... Types, class Use>
void with_type(Element element, const char* instruction, Use use) {
  if (!((element == kElement<Types> && (use(Types{}), true)) || ...)) {
    unwritten((std::string(instruction) + " of this element type").c_str());
  }
}

// For instructions that only move elements.
template <class Use>
void with_width(In tile, Use use) {
  if (tile.element_bytes == 4) return use(std::uint32_t{});
  if (tile.element_bytes == 2) return use(std::uint16_t{});
  if (tile.element_bytes == 1) return use(std::uint8_t{});
  unwritten("moving elements of 8 bytes");
}

}  // namespace pto
