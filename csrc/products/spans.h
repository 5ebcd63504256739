// Walking along rows of codes with the scales of their groups.
#pragma once

#include "products/codes.h"
#include "products/packing.h"

namespace torch_pypto {
namespace {

// kSpanColumns of a row. Past its end the codes may be any, and have the last group's numbers.
struct Span {
  const Byte* codes;
  Vec scale, zero;  // a lane for each kLaneColumns
};

// numbers[index] in each lane. An index is below kLanes.
template <class T>
ALWAYS_INLINE Vec picked(const T* numbers, Ints index) {
  return shuffle(load(numbers), index);
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// A shuffle of bytes costs a fraction of widening and then crossing the vector's halves.
ALWAYS_INLINE Vec picked(const BFloat16* numbers, Ints index) {
  const Ints bytes = index * 0x02020000 + 0x01008080;
  return Vec(_mm256_shuffle_epi8(__m256i(repeat(read<Quad>(numbers))), __m256i(bytes)));
}
ALWAYS_INLINE Vec picked(const Float16* numbers, Ints index) {
  const Shorts bytes = __builtin_convertvector(index, Shorts) * 0x0202 + 0x0100;
  return _mm256_cvtph_ps(_mm_shuffle_epi8(read<__m128i>(numbers), __m128i(bytes)));
}
#endif

// Spans of some rows, whose lanes all find their groups in the same way.
template <int kRows>
struct Run {
  Ints index;  // of each lane's scale, among the numbers from the span's first group on
  std::uintptr_t codes[kRows], numbers[kRows];  // where they would be for column 0
  Index last;                                   // column
  int shift;                                    // from a column to its group
  // For the end of a tensor, where whole vectors cannot be read.
  Byte padded_codes[kRows][kSpanColumns], padded_numbers[kRows][sizeof(Vec)];
};

class Groups {
 public:
  NEVER_INLINE Groups(const Weight& weight, int numbers)
      : weight_(weight),
        numbers_(numbers),
        bits_(8 / kFormatLayouts[int(weight.format)].per_element),
        group_bytes_(numbers * size_of(weight.scale.dtype)),
        numbers_stride_(weight.scale.stride * size_of(weight.scale.dtype)),
        count_(weight.scale.cols / numbers),
        size_(weight.inputs / count_),
        is_regular_(count_ == 1 || (size_ & (size_ - 1)) == 0),
        shift_(count_ == 1 || !is_regular_ ? kNoGroups : __builtin_ctzll(size_)),
        codes_end_(codes(weight.outputs - 1) + weight.values.cols),
        numbers_end_(numbers_of(weight.outputs - 1) + count_ * group_bytes_),
        index_((lane_numbers() * int(kLaneColumns) >> smaller(shift_, 31)) * numbers) {}

  bool are_multiples_of(Index columns) const { return count_ == 1 || size_ % columns == 0; }

  // ahead(the address of each row's codes), and then take(column, a span of each row), along
  // `columns`. `rows` do not descend. The numbers of the rows that lie `rows_ahead` after them are
  // prefetched. With kIsLight, `take` is so short that it is compiled for each type of number.
  template <class Codes, bool kIsLight, int kRows, class Ahead, class Take>
  ALWAYS_INLINE void walk(const Index (&rows)[kRows], Range columns, Index rows_ahead, Ahead ahead,
                          Take take) const {
    Run<kRows> run;
    const Dtype dtype = weight_.scale.dtype;
    for (std::size_t column = columns.first; Index(column) < columns.last;) {
      start(run, rows, {Index(column), columns.last}, rows_ahead);
      const Ints index = run.index;
      Span spans[kRows];
      const auto find = [&](auto element) __attribute__((always_inline)) {
        const std::size_t byte = column * Codes::kBits / 8;
        const std::size_t first = (column >> run.shift) * (1 + Codes::kHasZero);
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) {
          const auto* numbers = reinterpret_cast<decltype(&element)>(run.numbers[r]) + first;
          spans[r] = {reinterpret_cast<const Byte*>(run.codes[r] + byte), picked(numbers, index),
                      Codes::kHasZero ? picked(numbers, index + 1) : Vec{}};
        }
      };
      const auto along = [&](auto find_spans) __attribute__((always_inline)) {
        do {
#pragma GCC unroll 8
          for (const auto codes : run.codes) ahead(codes + column * Codes::kBits / 8);
          find_spans();
          take(column, spans);
        } while (Index(column += kSpanColumns) < run.last);
      };
      if constexpr (kIsLight) {
        with_type(dtype, [&](auto element) __attribute__((always_inline)) {
          along([&]() __attribute__((always_inline)) { find(element); });
        });
      } else {
        along([&]() __attribute__((always_inline)) { with_type(dtype, find); });
      }
    }
  }

 private:
  static constexpr int kNoGroups = 63;

  std::uintptr_t codes(Index index) const {
    return std::uintptr_t(weight_.values.data) + index * weight_.values.stride;
  }
  std::uintptr_t numbers_of(Index index) const {
    return std::uintptr_t(weight_.scale.data) + index * numbers_stride_;
  }

  // A run has many spans if groups are a power of two, and else one.
  template <int kRows>
  NEVER_INLINE void start(Run<kRows>& run, const Index (&rows)[kRows], Range columns,
                          Index rows_ahead) const {
    const Index first = (columns.first >> shift_) * group_bytes_;
    const Index bytes = ((columns.last - 1) >> shift_) * group_bytes_ + group_bytes_ - first;
    for (int r = 0; r < kRows; ++r) {
      run.codes[r] = codes(rows[r]), run.numbers[r] = numbers_of(rows[r]);
      prefetch<Level::kL1>(run.numbers[r] + rows_ahead * numbers_stride_ + first, bytes);
    }
    run.index = index_, run.shift = shift_, run.last = columns.last / kSpanColumns * kSpanColumns;
    const bool is_inside =
        run.codes[kRows - 1] + weight_.values.cols + kSpanColumns <= codes_end_ &&
        run.numbers[kRows - 1] + count_ * group_bytes_ + sizeof(Vec) <= numbers_end_;
    if (is_inside && is_regular_ && columns.first < run.last) return;
    const Index group = columns.first / size_, byte = columns.first * bits_ / 8;
    const Vec middles = (as_floats(Bits(lane_numbers())) + 0.5f) * float(kLaneColumns);
    const Ints groups = __builtin_convertvector(
        (middles + float(columns.first - group * size_)) / float(size_), Ints);
    const Ints most = Ints{} + std::int32_t(count_ - 1 - group);
    run.index = (groups < most ? groups : most) * numbers_;
    run.shift = kNoGroups, run.last = columns.first + kSpanColumns;
    for (int r = 0; r < kRows; ++r) {
      run.numbers[r] =
          padded(run.numbers[r] + group * group_bytes_, numbers_end_, run.padded_numbers[r]);
      run.codes[r] = padded(run.codes[r] + byte, codes_end_, run.padded_codes[r]) - byte;
    }
  }

  template <int kSize>
  static std::uintptr_t padded(std::uintptr_t from, std::uintptr_t end, Byte (&room)[kSize]) {
    if (from + kSize <= end) return from;
    __builtin_memset(room, 0, kSize);
    __builtin_memcpy(room, reinterpret_cast<const void*>(from), end - from);
    return std::uintptr_t(room);
  }

  const Weight& weight_;
  const int numbers_;  // of a group: its scale, and any zero
  const Index bits_, group_bytes_, numbers_stride_, count_, size_;
  const bool is_regular_;
  const int shift_;
  const std::uintptr_t codes_end_, numbers_end_;
  const Ints index_;
};

}  // namespace
}  // namespace torch_pypto
