// The cube unit. Operands in L0 are compact: where an element lies depends on the valid shape, so a
// product that is given another shape than its operands were extracted with reads the wrong ones.
// Only these instructions look into L0A and L0B, so here those are row-major.

#include <vector>

#include "tiles.h"

namespace pto {
namespace {

// Whole fractals: 16 along a result's axis, and along the depth 16 or a block if that is more.
Index padded_depth(In tile, Index depth) {
  return round_up(depth, std::max(kFractal, kBlock / tile.element_bytes));
}

struct Extent {
  Index rows, columns;
};

Extent extent(In tile, Index rows, Index columns) {
  if (tile.memory == TileType::Left) return {round_up(rows, kFractal), padded_depth(tile, columns)};
  return {padded_depth(tile, rows), round_up(columns, kFractal)};
}

template <class T>
T* elements(In tile, Extent extent) {
  return reinterpret_cast<T*>(bytes_of(tile, extent.rows * extent.columns * sizeof(T)));
}

template <class T>
void extract(In to, In from, Index row, Index column) {
  constexpr Index block = kBlock / sizeof(T);
  const bool transposed = from.fractals == SLayout::ColMajor;
  const Extent size = extent(to, to.valid_rows, to.valid_columns);
  require(row + to.valid_rows <= from.rows && column + to.valid_columns <= from.columns,
          "TEXTRACT passes the end of its source");
  require((transposed ? column : row) % kFractal == 0 && (transposed ? row : column) % block == 0,
          "TEXTRACT starts within a fractal");
  T* target = elements<T>(to, size);
  const T* source = elements<T>(from, {from.rows, from.columns});
  std::memset(target, 0xff, size.rows * size.columns * sizeof(T));
  for (Index i = 0; i < to.valid_rows; ++i) {
    T* line = target + i * size.columns;
    const Index r = row + i;
    if (transposed) {
      const T* first = source + (r / block * from.columns + column) * block + r % block;
      for (Index j = 0; j < to.valid_columns; ++j) line[j] = first[j * block];
    } else {
      for (Index j = 0; j < to.valid_columns; j += block) {
        std::memcpy(line + j, source + (column + j) * from.rows + r * block, kBlock);
      }
    }
  }
}

template <class Sum, class T>
const Sum* widened(In tile, Extent size, std::vector<Sum>& room) {
  const T* first = elements<T>(tile, size);
  room.resize(size.rows * size.columns);
  std::transform(first, first + room.size(), room.data(), [](T x) { return static_cast<Sum>(x); });
  return room.data();
}

// In L0C, all rows' first 16 columns come before their next 16.
template <class Sum, class T>
void multiply(In c, In a, In b, bool accumulate) {
  constexpr Index kLanes = 8, kRows = 4;
  typedef Sum Lanes __attribute__((vector_size(kLanes * sizeof(Sum)), aligned(sizeof(Sum))));
  static std::vector<Sum> left_room, right_room;
  const Index depth = a.valid_columns;
  const Extent left_size = extent(a, a.valid_rows, depth);
  const Extent right_size = extent(b, depth, b.valid_columns);
  const Index rows = left_size.rows, columns = right_size.columns;
  const Sum* left = widened<Sum, T>(a, left_size, left_room);
  const Sum* right = widened<Sum, T>(b, right_size, right_room);
  require(c.element == kElement<Sum> && a.element == b.element, "TMATMUL mixes its types");
  Sum* result = elements<Sum>(c, {rows, columns});
  for (Index n = 0; n < columns; n += kFractal) {
    for (Index m = 0; m < rows; m += kRows) {
      Lanes sums[kRows][2] = {};
      for (Index k = 0; k < depth; ++k) {
        const Lanes* weights = reinterpret_cast<const Lanes*>(right + k * columns + n);
        for (Index i = 0; i < kRows; ++i) {
          const Sum x = left[(m + i) * left_size.columns + k];
          sums[i][0] += x * weights[0];
          sums[i][1] += x * weights[1];
        }
      }
      Lanes* out = reinterpret_cast<Lanes*>(result + n * rows + m * kFractal);
      for (Index i = 0; i < 2 * kRows; ++i) {
        out[i] = accumulate ? out[i] + sums[i / 2][i % 2] : sums[i / 2][i % 2];
      }
    }
  }
}

void product(In c, In a, In b, bool accumulate) {
  require(std::max({a.valid_rows, a.valid_columns, b.valid_columns}) < 4096,
          "TMATMUL takes at most 4,095 along an axis");
  if (a.element == Element::i8) return multiply<std::int32_t, std::int8_t>(c, a, b, accumulate);
  with_type<float, half, bfloat16_t>(
      a.element, "TMATMUL", [&](auto x) { multiply<float, decltype(x)>(c, a, b, accumulate); });
}

}  // namespace

void TEXTRACT(In to, In from, Index row, Index column) {
  const bool to_operand = to.memory == TileType::Left || to.memory == TileType::Right;
  if (!to_operand || to.compact != CompactMode::Normal || from.memory != TileType::Mat ||
      from.fractals == SLayout::NoneBox) {
    unwritten("this TEXTRACT");
  }
  with_width(to, [&](auto x) { extract<decltype(x)>(to, from, row, column); });
}

void TMATMUL(In c, In a, In b) { product(c, a, b, false); }

void TMATMUL_ACC(In c, In sums, In a, In b) {
  if (c.address != sums.address) unwritten("TMATMUL_ACC into another tile");
  product(c, a, b, true);
}

}  // namespace pto
