// The `pto::` instructions that PyPTO's tile ops call, with their meaning on the A2.
//
// A tile's type only fills in a plain description, so that each instruction is one function and an
// emitted kernel compiles quickly. What is not written here does not compile, or throws.

#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

using half = _Float16;

struct bfloat16_t {
  std::uint16_t bits;

  bfloat16_t() = default;
  bfloat16_t(float value) {
    std::uint32_t wide;
    std::memcpy(&wide, &value, sizeof wide);
    bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const {
    const std::uint32_t wide = std::uint32_t{bits} << 16;
    float value;
    std::memcpy(&value, &wide, sizeof value);
    return value;
  }
};

namespace pto {

enum class TileType { Vec, Mat, Left, Right, Acc, Bias, Scaling };
enum class BLayout { RowMajor, ColMajor };
enum class SLayout { NoneBox, RowMajor, ColMajor };
enum class Layout { ND, NZ, MX_A_ND, MX_A_DN, MX_B_ND, MX_B_DN };
enum class PadValue { Null, Zero, Max, Min };
enum class CompactMode { Null, Normal };
enum class RoundMode { CAST_NONE, CAST_RINT, CAST_ROUND, CAST_FLOOR, CAST_CEIL, CAST_TRUNC };
enum class SaturationMode { ON, OFF };
enum class CmpMode { EQ, NE, LT, LE, GT, GE };
enum class MaskPattern { P0101, P1010, P0001, P0010, P0100, P1000, P1111 };
enum class AtomicType { AtomicNone, AtomicAdd };
enum class ReluPreMode { NoRelu, NormalRelu };
enum class AccToVecMode { SingleModeVec0, SingleModeVec1 };
struct MrgSortExecutedNumList {};
struct TileConfig {
  static constexpr int alignedSize = 32, fractalABSize = 512, fractalCSize = 1024;
};

enum class Element { f32, f16, bf16, i32, u32, i16, i8, u8, other };

template <class T>
constexpr Element kElement = std::is_same_v<T, float>           ? Element::f32
                             : std::is_same_v<T, half>          ? Element::f16
                             : std::is_same_v<T, bfloat16_t>    ? Element::bf16
                             : std::is_same_v<T, std::int32_t>  ? Element::i32
                             : std::is_same_v<T, std::uint32_t> ? Element::u32
                             : std::is_same_v<T, std::int16_t>  ? Element::i16
                             : std::is_same_v<T, std::int8_t>   ? Element::i8
                             : std::is_same_v<T, std::uint8_t>  ? Element::u8
                                                                : Element::other;

struct AnyTile {
  TileType memory;
  Element element;
  int element_bytes, rows, columns;
  BLayout blocks;
  SLayout fractals;
  CompactMode compact;
  std::int64_t valid_rows, valid_columns;
  std::uint64_t address;

  // These steer how the cube unit pads and rounds fp32, and no exact result depends on them.
  void SetKAligned(bool) {}
  void ResetMadMode() {}
};

template <TileType memory_, class T, int Rows, int Cols, BLayout blocks_ = BLayout::RowMajor,
          int ValidRows = Rows, int ValidCols = Cols, SLayout fractals_ = SLayout::NoneBox,
          int = TileConfig::fractalABSize, PadValue pad = PadValue::Null,
          CompactMode compact_ = CompactMode::Null>
struct Tile : AnyTile {
  static_assert(pad == PadValue::Null, "no instruction here pads");
  using DType = T;

  Tile(std::int64_t valid_rows = ValidRows, std::int64_t valid_columns = ValidCols)
      : AnyTile{memory_,   kElement<T>, sizeof(T),  Rows,          Cols, blocks_,
                fractals_, compact_,    valid_rows, valid_columns, 0} {}
};

#define STAND_IN_CUBE_TILE(name, memory, blocks, fractals, compact)                  \
  template <class T, int Rows, int Cols, int ValidRows = Rows, int ValidCols = Cols> \
  using name =                                                                       \
      Tile<TileType::memory, T, Rows, Cols, BLayout::blocks, ValidRows, ValidCols,   \
           SLayout::fractals, TileConfig::fractalABSize, PadValue::Null, CompactMode::compact>;
STAND_IN_CUBE_TILE(TileLeft, Left, RowMajor, RowMajor, Null)
STAND_IN_CUBE_TILE(TileLeftCompact, Left, RowMajor, RowMajor, Normal)
STAND_IN_CUBE_TILE(TileRight, Right, RowMajor, ColMajor, Null)
STAND_IN_CUBE_TILE(TileRightCompact, Right, RowMajor, ColMajor, Normal)
STAND_IN_CUBE_TILE(TileAcc, Acc, ColMajor, RowMajor, Null)
template <class, int...>
struct TileLeftScaleCompact;
template <class, int...>
struct TileRightScaleCompact;

struct Axes {
  std::int64_t at[5];

  void fill(const std::int64_t* given);  // in place of each -1
};

#define STAND_IN_AXES(name)                                                          \
  template <int a = -1, int b = -1, int c = -1, int d = -1, int e = -1>              \
  struct name : Axes {                                                               \
    name(std::int64_t v, std::int64_t w = 0, std::int64_t x = 0, std::int64_t y = 0, \
         std::int64_t z = 0)                                                         \
        : Axes{{a, b, c, d, e}} {                                                    \
      const std::int64_t given[] = {v, w, x, y, z};                                  \
      fill(given);                                                                   \
    }                                                                                \
  };
STAND_IN_AXES(Shape)
STAND_IN_AXES(Stride)

struct AnyGlobal {
  Element element;
  int element_bytes;
  Layout layout;
  Axes shape, stride;
  char* address;
};

template <class T, class, class, Layout layout_ = Layout::ND>
struct GlobalTensor : AnyGlobal {
  using DType = T;

  GlobalTensor(T* address, const Axes& shape, const Axes& stride)
      : AnyGlobal{kElement<T>, sizeof(T), layout_,
                  shape,       stride,    reinterpret_cast<char*>(address)} {}
};

using In = const AnyTile&;

[[noreturn]] void unwritten(const char* what);

template <class = void>
void TASSIGN(AnyTile& tile, std::uint64_t address) {
  tile.address = address;
}
inline void TASSIGN(AnyGlobal& global, void* address) {
  global.address = static_cast<char*>(address);
}

// transfers.cpp
void TLOAD(In to, const AnyGlobal& from);
void store(const AnyGlobal& to, In from);
template <class = void, class = void, AtomicType atomic = AtomicType::AtomicNone,
          ReluPreMode relu = ReluPreMode::NoRelu>
void TSTORE(const AnyGlobal& to, In from) {
  static_assert(atomic == AtomicType::AtomicNone && relu == ReluPreMode::NoRelu);
  store(to, from);
}

// cube.cpp
void TEXTRACT(In to, In from, std::int64_t row, std::int64_t column);
template <class, class, ReluPreMode, class... Arguments>
void TEXTRACT(Arguments&&...) = delete;
void TMATMUL(In c, In a, In b);
void TMATMUL_ACC(In c, In sums, In a, In b);

// vector.cpp. A double holds any scalar that these take.
void TMOV(In to, In from);
template <class, class, AccToVecMode>
void TMOV(In to, In from) = delete;
void TEXPANDS(In to, double value);
void TROWEXPAND(In to, In from);
void TCOLEXPAND(In to, In from);
void TCVT(In to, In from, RoundMode mode, SaturationMode = SaturationMode::OFF);
void TABS(In to, In x);
void TEXP(In to, In x);
void TLOG(In to, In x);
void TSQRT(In to, In x);
#define STAND_IN_BINARY(name)   \
  void name(In to, In x, In y); \
  void name##S(In to, In x, double y);
STAND_IN_BINARY(TADD)
STAND_IN_BINARY(TSUB)
STAND_IN_BINARY(TMUL)
STAND_IN_BINARY(TDIV)
STAND_IN_BINARY(TMAX)
STAND_IN_BINARY(TMIN)
void TPARTADD(In to, In x, In y);
void TPARTMAX(In to, In x, In y);
void TROWSUM(In to, In x, In scratch);
void TROWMAX(In to, In x, In scratch);
void TCOLSUM(In to, In x, In scratch, bool pairwise);
void TCOLMAX(In to, In x);
void TCMP(In mask, In x, In y, CmpMode mode);
void TCMPS(In mask, In x, double y, CmpMode mode);
void TSEL(In to, In mask, In set, In clear, In scratch);

// sorting.cpp
void TGATHER(In to, In from, In indices, In scratch);
void gather_by_pattern(In to, In from, MaskPattern pattern);
template <class, class, MaskPattern pattern>
void TGATHER(In to, In from) {
  gather_by_pattern(to, from, pattern);
}
void count_from(In to, std::int64_t first);
template <class, class, int descending>
void TCI(In to, std::int64_t first) {
  static_assert(!descending);
  count_from(to, first);
}
void TSORT32(In to, In values, In indices, In scratch);
void TMRGSORT(In to, In from, std::int64_t list_columns);
void merge_two(In to, In scratch, In first, In second);
template <class, class, class, class, bool until_exhausted>
void TMRGSORT(In to, MrgSortExecutedNumList&, In scratch, In first, In second) {
  static_assert(!until_exhausted);
  merge_two(to, scratch, first, second);
}

// The tile ops name these too.
#define STAND_IN_UNWRITTEN(name) \
  template <class... Arguments>  \
  void name(Arguments&&...) = delete;
#include "unwritten.inc"

}  // namespace pto
