// The vector unit's arithmetic. Unless noted, the result's valid shape is what is computed, and
// each operand keeps its own row stride.

#include <cmath>
#include <functional>
#include <limits>
#include <vector>

#include "tiles.h"

namespace pto {
namespace {

// A NaN must never be lost, since it is how an unwritten element shows.
constexpr auto kLarger = [](auto x, auto y) { return x != x || x > y ? x : y; };
constexpr auto kSmaller = [](auto x, auto y) { return x != x || x < y ? x : y; };

template <class Use>
void with_number(In tile, const char* instruction, Use use) {
  with_type<float, half, std::int32_t, std::int16_t>(tile.element, instruction, use);
}

template <class To, class From, class Function>
void map(In to, In x, Function function) {
  if (is_empty(to)) return;
  const Rows<To> out(to);
  const Rows<From> in(x, to);
  for (Index i = 0; i < to.valid_rows; ++i) {
    for (Index j = 0; j < to.valid_columns; ++j) out[i][j] = static_cast<To>(function(in[i][j]));
  }
}

template <class Function>
void unary(const char* name, In to, In x, Function function) {
  with_type<float, half>(to.element, name, [&](auto type) {
    map<decltype(type), decltype(type)>(to, x, [&](float value) { return function(value); });
  });
}

template <class Function>
void with_scalar(const char* name, In to, In x, double y, Function function) {
  // The A2 then computes nothing.
  require(is_empty(to) || (to.valid_rows == x.valid_rows && to.valid_columns == x.valid_columns),
          "an instruction with a scalar, whose tiles differ in their valid shapes");
  with_number(to, name, [&](auto type) {
    using T = decltype(type);
    map<T, T>(to, x, [&, scalar = static_cast<T>(y)](T value) { return function(value, scalar); });
  });
}

template <class Function>
void binary(const char* name, In to, In x, In y, Function function) {
  if (is_empty(to)) return;
  with_number(to, name, [&](auto type) {
    const Rows<decltype(type)> out(to), left(x, to), right(y, to);
    for (Index i = 0; i < to.valid_rows; ++i) {
      for (Index j = 0; j < to.valid_columns; ++j) out[i][j] = function(left[i][j], right[i][j]);
    }
  });
}

// Where only one operand is valid, the result is that one.
template <class Function>
void partial(const char* name, In to, In x, In y, Function function) {
  if (is_empty(to)) return;
  with_number(to, name, [&](auto type) {
    const Rows<decltype(type)> out(to), left(x, to), right(y, to);
    for (Index i = 0; i < to.valid_rows; ++i) {
      for (Index j = 0; j < to.valid_columns; ++j) {
        const bool in_x = i < x.valid_rows && j < x.valid_columns;
        const bool in_y = i < y.valid_rows && j < y.valid_columns;
        require(in_x || in_y, "a partial instruction, where neither operand is valid");
        out[i][j] = !in_y ? left[i][j] : !in_x ? right[i][j] : function(left[i][j], right[i][j]);
      }
    }
  });
}

// In pairs, as a sum in turn would lose digits that the card keeps.
template <class T, class Function>
T reduced(const T* first, Index count, Index step, Function function) {
  if (count == 1) return *first;
  const Index half = count / 2;
  return function(reduced(first, half, step, function),
                  reduced(first + half * step, count - half, step, function));
}

// A reduction covers its source's valid shape.
template <class Function>
void reduce(const char* name, In to, In x, bool along_rows, Function function) {
  if (is_empty(x)) return;
  with_type<float>(x.element, name, [&](auto type) {
    const Index rows = x.valid_rows, columns = x.valid_columns;
    const Rows<decltype(type)> in(x), out(to, along_rows ? rows : 1, along_rows ? 1 : columns);
    for (Index i = 0; i < (along_rows ? rows : columns); ++i) {
      if (along_rows) out[i][0] = reduced(in[i], columns, 1, function);
      if (!along_rows) out[0][i] = reduced(in[0] + i, rows, x.columns, function);
    }
  });
}

// `source(row, column)` gives the bits of each element.
template <class T, class Source>
void fill(In to, Source source) {
  const Rows<T> out(to);
  for (Index i = 0; i < to.valid_rows; ++i) {
    for (Index j = 0; j < to.valid_columns; ++j) out[i][j] = source(i, j);
  }
}

float whole(float x, RoundMode mode) {
  switch (mode) {
    case RoundMode::CAST_NONE:
    case RoundMode::CAST_RINT:
      return std::nearbyint(x);
    case RoundMode::CAST_ROUND:
      return std::round(x);
    case RoundMode::CAST_FLOOR:
      return std::floor(x);
    case RoundMode::CAST_CEIL:
      return std::ceil(x);
    case RoundMode::CAST_TRUNC:
      return std::trunc(x);
  }
  unwritten("this rounding mode");
}

template <class T>
T saturated(float x) {
  using Limits = std::numeric_limits<T>;
  return x != x ? 0 : static_cast<T>(std::clamp<double>(x, Limits::min(), Limits::max()));
}

bool holds(float x, float y, CmpMode mode) {
  const bool results[] = {x == y, x != y, x<y, x <= y, x> y, x >= y};
  return results[static_cast<int>(mode)];
}

// A bit for each element of the source's valid shape, from the lowest. The mask's is not read.
template <class Other>
void compare(In mask, In x, CmpMode mode, Other other) {
  if (is_empty(x)) return;
  with_type<float, half>(x.element, "TCMP", [&](auto type) {
    const Rows<decltype(type)> in(x);
    const Rows<std::uint8_t> out(mask, x.valid_rows, (x.valid_columns + 7) / 8);
    for (Index i = 0; i < x.valid_rows; ++i) {
      const auto right = other(type, i);
      for (Index j = 0; j < x.valid_columns; ++j) {
        const int others = out[i][j / 8] & ~(1 << j % 8);
        out[i][j / 8] = others | holds(in[i][j], right(j), mode) << j % 8;
      }
    }
  });
}

}  // namespace

void TMOV(In to, In from) {
  AnyTile both = to;
  both.valid_rows = std::min(to.valid_rows, from.valid_rows);
  both.valid_columns = std::min(to.valid_columns, from.valid_columns);
  with_width(to, [&](auto type) {
    map<decltype(type), decltype(type)>(both, from, [](auto bits) { return bits; });
  });
}

void TEXPANDS(In to, double value) {
  if (is_empty(to)) return;
  with_type<float, half, bfloat16_t, std::int32_t, std::int16_t>(
      to.element, "TEXPANDS", [&](auto type) {
        using T = decltype(type);
        fill<T>(to, [scalar = static_cast<T>(value)](Index, Index) { return scalar; });
      });
}

void TROWEXPAND(In to, In from) {
  if (is_empty(to) || is_empty(from)) return;
  with_width(to, [&](auto type) {
    const Rows<decltype(type)> in(from, to.valid_rows, 1);
    fill<decltype(type)>(to, [&](Index row, Index) { return in[row][0]; });
  });
}

void TCOLEXPAND(In to, In from) {
  if (is_empty(to) || is_empty(from)) return;
  with_width(to, [&](auto type) {
    const Rows<decltype(type)> in(from, 1, to.valid_columns);
    fill<decltype(type)>(to, [&](Index, Index column) { return in[0][column]; });
  });
}

void TCVT(In to, In from, RoundMode mode, SaturationMode) {
  using std::int16_t, std::int32_t, std::int8_t, std::uint8_t;
  bool done = false;
  const auto cast = [&](auto source, auto target) {
    using From = decltype(source);
    using To = decltype(target);
    if (from.element != kElement<From> || to.element != kElement<To>) return;
    done = true;
    if constexpr (std::is_integral_v<To>) {
      map<To, From>(to, from, [&](float x) { return saturated<To>(whole(x, mode)); });
    } else if constexpr (std::is_same_v<To, From>) {
      map<To, From>(to, from, [&](float x) { return whole(x, mode); });
    } else {
      if (mode > RoundMode::CAST_RINT) unwritten("rounding to a float other than to nearest even");
      map<To, From>(to, from, [](From x) { return static_cast<float>(x); });
    }
  };
  const auto casts = [&](auto source, auto... targets) { (cast(source, targets), ...); };
  casts(float{}, float{}, half{}, bfloat16_t{}, int32_t{});
  casts(half{}, float{}, int16_t{}, int8_t{}, uint8_t{});
  casts(bfloat16_t{}, float{});
  casts(int32_t{}, float{});
  casts(int16_t{}, float{}, half{});
  casts(int8_t{}, half{});
  casts(uint8_t{}, half{});
  if (!done) unwritten("TCVT between these types");
}

void TABS(In to, In x) {
  unary("TABS", to, x, [](float value) { return std::abs(value); });
}
void TEXP(In to, In x) {
  unary("TEXP", to, x, [](float value) { return std::exp(value); });
}
void TLOG(In to, In x) {
  unary("TLOG", to, x, [](float value) { return std::log(value); });
}
void TSQRT(In to, In x) {
  unary("TSQRT", to, x, [](float value) { return std::sqrt(value); });
}

#define DEFINE_BINARY(name, function)                                 \
  void name(In to, In x, In y) { binary(#name, to, x, y, function); } \
  void name##S(In to, In x, double y) { with_scalar(#name "S", to, x, y, function); }
DEFINE_BINARY(TADD, std::plus())
DEFINE_BINARY(TSUB, std::minus())
DEFINE_BINARY(TMUL, std::multiplies())
DEFINE_BINARY(TDIV, std::divides())
DEFINE_BINARY(TMAX, kLarger)
DEFINE_BINARY(TMIN, kSmaller)

void TPARTADD(In to, In x, In y) { partial("TPARTADD", to, x, y, std::plus()); }
void TPARTMAX(In to, In x, In y) { partial("TPARTMAX", to, x, y, kLarger); }

void TROWSUM(In to, In x, In scratch) {
  spoil(scratch);
  reduce("TROWSUM", to, x, true, std::plus());
}
void TROWMAX(In to, In x, In scratch) {
  spoil(scratch);
  reduce("TROWMAX", to, x, true, kLarger);
}
void TCOLSUM(In to, In x, In scratch, bool) {
  spoil(scratch);
  reduce("TCOLSUM", to, x, false, std::plus());
}
void TCOLMAX(In to, In x) { reduce("TCOLMAX", to, x, false, kLarger); }

void TCMP(In mask, In x, In y, CmpMode mode) {
  compare(mask, x, mode, [&](auto type, Index row) {
    return [line = Rows<decltype(type)>(y, x)[row]](Index column) { return line[column]; };
  });
}

void TCMPS(In mask, In x, double y, CmpMode mode) {
  compare(mask, x, mode, [&](auto type, Index) {
    return [scalar = static_cast<decltype(type)>(y)](Index) { return scalar; };
  });
}

void TSEL(In to, In mask, In set, In clear, In scratch) {
  if (is_empty(to)) return;
  spoil(scratch);
  const Rows<std::uint8_t> bits(mask, to.valid_rows, (to.valid_columns + 7) / 8);
  with_width(to, [&](auto type) {
    const Rows<decltype(type)> ones(set, to), zeros(clear, to);
    fill<decltype(type)>(to, [&](Index i, Index j) {
      return bits[i][j / 8] >> j % 8 & 1 ? ones[i][j] : zeros[i][j];
    });
  });
}

}  // namespace pto
