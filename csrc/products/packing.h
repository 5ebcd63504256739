// The forms in which products read a token's activations.
#pragma once

#include "products/tile.h"
#include "threads/team.h"
#include "vectors/dot.h"
#include "vectors/rows.h"

namespace torch_pypto {
namespace {

// A row is Blocks of one of these types, or Digits, or the floats of Eighths.
enum class Packing { kFloat32, kBFloat16, kFloat16, kInt8, kDigits, kEighths };

constexpr Packing packing_of(Dtype dtype) {
  return dtype == Dtype::kBFloat16  ? Packing::kBFloat16
         : dtype == Dtype::kFloat16 ? Packing::kFloat16
                                    : Packing::kFloat32;
}

constexpr Index kPaddedColumns = 128;  // zeros fill a row to a multiple of it
constexpr int kVectorTokens = kLanes / 4;
// Every group is a multiple of 16 codes, so the columns of a lane share a scale.
constexpr Index kLaneColumns = 8, kSpanColumns = kLaneColumns * kLanes;

// Of a row in int8. What raising the weights adds is taken back by `start` from each lane's sum, or
// in interleaved rows by `total_start` from the whole.
struct Int8Header {
  Ints start;
  std::uint32_t total_start;
  float scale;
};

// The rows of one job. For a few tokens each lies by itself. For many, each kVectorTokens rows are
// interleaved in the room that they would take, 16 bytes at a time, and so are any that are left.
struct Activations {
  Packing packing;
  char* data;
  Index row_bytes;
  Int8Header* headers;
  Index interleaved;  // how many rows, or 0

  // From one 16 bytes of a row to its next.
  Index pitch(Index token) const {
    const Index left = interleaved - token / kVectorTokens * kVectorTokens;
    return sizeof(Quad) * (interleaved ? smaller<Index>(left, kVectorTokens) : 1);
  }
  char* start(Index token) const {
    const Index place = interleaved ? token % kVectorTokens : 0;
    return data + (token - place) * row_bytes + place * sizeof(Quad);
  }

  template <class T>
  Packed<T> packed() const {
    return {reinterpret_cast<Block<T>*>(data), row_bytes / Index(sizeof(Block<T>))};
  }
};

class RowWriter {
 public:
  RowWriter(const Activations& x, Index token) : to_(x.start(token)), pitch_(x.pitch(token)) {}

  template <class Value>
  ALWAYS_INLINE void put(const Value& value) {
    Quad quads[sizeof value / (sizeof(Quad))];
    __builtin_memcpy(quads, &value, sizeof value);
    for (const Quad quad : quads) write(to_, quad), to_ += pitch_;
  }

 private:
  char* to_;
  Index pitch_;
};

constexpr float kRoundingShift = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

ALWAYS_INLINE Vec magnitude(Vec v) { return Vec(Bits(v) & 0x7fffffff); }

// kSpanColumns activations. A lane holds eight neighbours, as it does of four-bit codes.
struct Eighths {
  Vec v[8];

  static ALWAYS_INLINE Eighths from(const float* x) {
    Eighths all = read<Eighths>(x);
    for (int round = 0; round < 3; ++round) all = all.unzipped();
    return all;
  }

 private:
  // The even elements of them all, then the odd ones.
  ALWAYS_INLINE Eighths unzipped() const {
    Eighths parted;
    for (int i = 0; i < 8; ++i) {
      parted.v[i] = shuffle(v[i % 4 * 2], v[i % 4 * 2 + 1], 2 * lane_numbers() + i / 4);
    }
    return parted;
  }
};

// Eighths as 16-bit whole numbers. Each lane has its own scale. That is a power of two, so a bf16
// is exact unless it is under 1/64 of the lane's largest.
struct Digits {
  static constexpr int kSize = kSpanColumns;

  EightWholes wholes;
  Vec scale;  // NaN if any of the eight is not finite
  Vec sum;    // of what they stand for

  static ALWAYS_INLINE Digits from(const Eighths& x) {
    const auto& v = x.v;
    Vec peak = splat(0x1p-100f), zeros{};
    for (const Vec each : v) peak = kMax(peak, magnitude(each)), zeros += each - each;
    // The carry keeps the high digit under 128.
    const Bits exponent = ((Bits(peak) + (1 << 17)) & 0x7f800000) - (14 << 23);
    const Vec scale = Vec(exponent), inverse = Vec((254 << 23) - exponent);
    EightWholes wholes{};
    Vec sum{};
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      const Vec shifted = v[i] * inverse + kRoundingShift;
      wholes.put(i, Bits(shifted));
      sum += shifted - kRoundingShift;
    }
    return {wholes, scale + zeros, sum * scale};
  }
};

constexpr std::uint32_t kRaise = kRaisesWeights ? 0x80808080 : 0;

// Weights are raised as they are read. Activations are written as they are, and never -128.
template <>
struct Block<Int8> {
  using Sum = Ints;
  static constexpr int kSize = 4 * kLanes;

  Ints bytes;

  static ALWAYS_INLINE Block from(const Int8* elements) {
    return {Ints(read<Bits>(elements) ^ kRaise)};
  }
  static ALWAYS_INLINE Ints add_products(Vec weights, Vec x, Ints sum) {
    return dot(Ints(weights), Ints(x), sum);
  }
  ALWAYS_INLINE Ints multiply_add(Block x, Ints sum) const { return dot(bytes, x.bytes, sum); }
};

// With one scale for the row, which a NaN or an infinity in it makes NaN.
NEVER_INLINE void pack_int8(const Activations& x, Index token, const float* from, Index width) {
  using Bytes = Int8 __attribute__((vector_size(kLanes)));
  constexpr float kLeastScale = 1e-30f;  // of an all-zero row
  Vec peaks{}, zeros{};
  for (Index at = 0; at < width; at += kLanes) {
    const Vec v = load(from + at, width - at);
    peaks = kMax(peaks, magnitude(v));
    zeros += v - v;
  }
  const float scale = larger(reduce(peaks, kMax) / 127, kLeastScale) + reduce(zeros, kAdd);
  RowWriter writer(x, token);
  Bits total{};
  const Index padded = ceil_div(width, kPaddedColumns) * kPaddedColumns;
  for (Index first = 0; first < padded; first += sizeof(Quad)) {
    Bytes codes[sizeof(Quad) / kLanes];
    for (Index at = first; at < first + Index(sizeof(Quad)); at += kLanes) {
      const Vec v = at < width ? load(from + at, width - at) : Vec{};
      const Bits whole = Bits(v / scale + kRoundingShift) - Bits(splat(kRoundingShift));
      codes[(at - first) / kLanes] = __builtin_convertvector(whole, Bytes);
      total += whole;
    }
    writer.put(codes);
  }
  Int8Header& header = x.headers[token] = Int8Header{Ints{}, 0, scale};
  if (!kRaisesWeights) return;
  for (int lane = 0; lane < kLanes; ++lane) header.total_start -= 128 * total[lane];
  for (Index at = 0; !x.interleaved && at < padded; at += sizeof(Ints)) {
    header.start -= dot(Ints(Bits{} + kRaise), read<Ints>(x.start(token) + at), Ints{});
  }
}

// Every packing but int8 is rounded to the model's dtype, as eager's activations are. An entry of
// `order` that names no input counts as the nearest one that does.
NEVER_INLINE void pack(const Activations& x, Index token, const float* from, Index width,
                       const std::int32_t* order, Dtype model) {
  if (x.packing == Packing::kInt8) return pack_int8(x, token, from, width);
  RowWriter writer(x, token);
  for (Index first = 0; first < width; first += kPaddedColumns) {
    const Index count = smaller(kPaddedColumns, width - first);
    const float* some = from + first;
    alignas(kCacheLine) float room[kPaddedColumns];
    if (order || count < kPaddedColumns) {
      set(room, kPaddedColumns, 0);
      for (Index i = 0; i < count; ++i) {
        room[i] = order ? from[smaller<Index>(larger(order[first + i], 0), width - 1)] : some[i];
      }
      some = room;
    }
    with_type(model, [&](auto element) {
      using T = decltype(element);
      for (Index at = 0; at < kPaddedColumns; at += kBlock) {
        T rounded[kBlock];
        store(rounded, load(some + at));
        store(rounded + kLanes, load(some + at + kLanes));
        if (x.packing == packing_of(model)) {
          writer.put(Block<T>::from(rounded));
        } else {
          write(room + at, Pair{load(rounded), load(rounded + kLanes)});
        }
      }
    });
    if (x.packing == Packing::kDigits || x.packing == Packing::kEighths) {
      for (Index at = 0; at < kPaddedColumns; at += kSpanColumns) {
        const Eighths span = Eighths::from(room + at);
        x.packing == Packing::kDigits ? writer.put(Digits::from(span)) : writer.put(span);
      }
    } else if (x.packing != packing_of(model)) {
      for (Index at = 0; at < kPaddedColumns; at += kLanes) writer.put(load(room + at));
    }
  }
}

// An odd count of blocks keeps the rows of a tile out of each other's cache sets. The spare
// one is there to be read, too, by a whole vector at the end of fewer than kVectorTokens rows.
inline Index packed_bytes(Packing packing, Index width) {
  const auto bytes = [=](auto block) -> Index {
    return (ceil_div(width, kPaddedColumns) * kPaddedColumns / block.kSize | 1) * sizeof block;
  };
  return packing == Packing::kDigits     ? bytes(Digits{})
         : packing == Packing::kInt8     ? bytes(Block<Int8>{})
         : packing == Packing::kBFloat16 ? bytes(Block<BFloat16>{})
                                         : bytes(Block<float>{});
}

}  // namespace
}  // namespace torch_pypto
