// The vector unit's gathers and sorts. A sorted list is of pairs, with the largest value first.

#include <vector>

#include "tiles.h"

namespace pto {
namespace {

constexpr Index kSorted = 32;  // values that one sort takes

struct Pair {
  std::uint32_t value, index;
};

// By sign and magnitude, which also gives each NaN a place. Equal values keep their order.
bool before(Pair a, Pair b) {
  const auto rank = [](std::uint32_t bits) { return bits >> 31 ? ~bits : bits | 1u << 31; };
  return rank(a.value) > rank(b.value);
}

Pair* pairs(In tile, Index count) {
  if (tile.element != Element::f32) unwritten("sorting what is not fp32");
  return reinterpret_cast<Pair*>(Rows<float>(tile, 1, 2 * count)[0]);
}

// Takes the better head of the two lists in turn, whether or not they are sorted.
std::vector<Pair> merged(std::vector<Pair> first, const Pair* second, Index count) {
  std::vector<Pair> all;
  auto head = first.begin();
  for (const Pair* other = second; head != first.end() || other != second + count;) {
    const bool take_other =
        head == first.end() || (other != second + count && before(*other, *head));
    all.push_back(take_other ? *other++ : *head++);
  }
  return all;
}

}  // namespace

void TGATHER(In to, In from, In indices, In) {
  if (is_empty(to)) return;
  require(indices.element == Element::i32, "TGATHER takes int32 indices");
  with_width(to, [&](auto type) {
    const Rows<decltype(type)> out(to), in(from);
    const Rows<std::int32_t> at(indices, to);
    for (Index i = 0; i < to.valid_rows; ++i) {
      for (Index j = 0; j < to.valid_columns; ++j) {
        require(0 <= at[i][j] && at[i][j] < from.rows * from.columns, "TGATHER leaves its tile");
        out[i][j] = in[0][at[i][j]];
      }
    }
  });
}

// What is kept of all the source's valid rows lies end to end, whatever the result's shape.
void gather_by_pattern(In to, In from, MaskPattern pattern) {
  if (pattern > MaskPattern::P1010) unwritten("TGATHER by this pattern");
  if (is_empty(from)) return;
  const Index each = from.valid_columns / 2;
  with_width(to, [&](auto type) {
    const Rows<decltype(type)> out(to, 1, from.valid_rows * each), in(from);
    for (Index i = 0; i < from.valid_rows; ++i) {
      for (Index j = 0; j < each; ++j) {
        out[0][i * each + j] = in[i][2 * j + (pattern == MaskPattern::P1010)];
      }
    }
  });
}

void count_from(In to, Index first) {
  const Rows<std::uint32_t> out(to, 1, to.valid_columns);
  for (Index j = 0; j < to.valid_columns; ++j) out[0][j] = first + j;
}

// Sorts each 32 values by themselves. The last 32 are filled up with values below all others.
void TSORT32(In to, In values, In indices, In) {
  if (to.valid_rows != 1) unwritten("TSORT32 of several rows");
  const Index count = values.valid_columns, room = round_up(count, kSorted);
  const Rows<std::uint32_t> value(values, 1, count), index(indices, 1, room);
  std::vector<Pair> all;
  for (Index j = 0; j < room; ++j) all.push_back({j < count ? value[0][j] : ~0u, index[0][j]});
  for (auto at = all.begin(); at != all.end(); at += kSorted) {
    std::stable_sort(at, at + kSorted, before);
  }
  std::copy(all.begin(), all.end(), pairs(to, room));
}

// Merges each four neighbouring lists. What is left over after the last four is not moved.
void TMRGSORT(In to, In from, Index list_columns) {
  const Index each = list_columns / 2, merges = from.valid_columns / (4 * list_columns);
  require(each % kSorted == 0 && 1 <= merges && merges <= 255, "TMRGSORT beyond its limits");
  const Pair* lists = pairs(from, 4 * each * merges);
  Pair* out = pairs(to, 4 * each * merges);
  for (Index merge = 0; merge < merges; ++merge) {
    std::vector<Pair> all;
    for (Index list = 0; list < 4; ++list, lists += each) all = merged(all, lists, each);
    out = std::copy(all.begin(), all.end(), out);
  }
}

// The merge goes through `scratch`, so the result may lie over a source.
void merge_two(In to, In scratch, In first, In second) {
  const Index counts[] = {first.valid_columns / 2, second.valid_columns / 2};
  const Pair* start = pairs(first, counts[0]);
  const auto all = merged({start, start + counts[0]}, pairs(second, counts[1]), counts[1]);
  std::copy(all.begin(), all.end(), pairs(scratch, all.size()));
  const Index kept = round_up(to.valid_columns * sizeof(float), kBlock) / sizeof(Pair);
  std::memmove(pairs(to, kept), pairs(scratch, kept), kept * sizeof(Pair));
}

}  // namespace pto
