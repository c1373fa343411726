// Integer arithmetic. Where the sign makes no difference, only the unsigned type has a handler.
#include <algorithm>
#include <limits>

#include "lanewise.h"
#include "table.h"

namespace ptx {
namespace {

template <class T>
T quotient(T a, T b) {
  if (b == 0) {
    return static_cast<T>(-1);
  }
  return static_cast<T>(std::is_signed_v<T> && b == static_cast<T>(-1) ? 0 - a : a / b);
}

template <class T>
T remainder(T a, T b) {
  if (b == 0) {
    return static_cast<T>(-1);
  }
  return static_cast<T>(std::is_signed_v<T> && b == static_cast<T>(-1) ? 0 : a % b);
}

s32 saturated(s64 value) {
  using Limits = std::numeric_limits<s32>;
  return static_cast<s32>(std::clamp<s64>(value, Limits::min(), Limits::max()));
}

template <class T>
void add_for_either_sign(HandlerTable& table) {
  const std::string type = suffix_of<T>();
  table["add" + type] = on_bits([](T a, T b) -> T { return a + b; });
  table["sub" + type] = on_bits([](T a, T b) -> T { return a - b; });
  table["mul.lo" + type] = on_bits([](T a, T b) -> T { return 1u * a * b; });
  table["mad.lo" + type] = on_bits([](T a, T b, T c) -> T { return 1u * a * b + c; });
}

// The third source of each is the carry that comes in.
template <class T>
void add_with_carries(HandlerTable& table) {
  const std::string type = suffix_of<T>();
  table["add.carrying" + type] = on_bits([](T a, T b, u32 carry) -> T { return a + b + carry; });
  table["sub.carrying" + type] = on_bits([](T a, T b, u32 carry) -> T { return a - b - carry; });
  table["add.carry" + type] = {
      lanewise([](T a, T b, u32 carry) -> u32 { return carry != 0 ? a >= ~b : a > ~b; })};
  table["sub.carry" + type] = {
      lanewise([](T a, T b, u32 carry) -> u32 { return carry != 0 ? a <= b : a < b; })};
}

// `Wide` holds the whole product of two.
template <class T, class Wide>
void add_for_one_sign(HandlerTable& table) {
  const std::string type = suffix_of<T>();
  table["div" + type] = on_bits([](T a, T b) { return quotient(a, b); });
  table["rem" + type] = on_bits([](T a, T b) { return remainder(a, b); });
  table["mul.hi" + type] = on_bits([](T a, T b) -> T { return Wide{a} * b >> 8 * sizeof(T); });
  table["sad" + type] = on_bits([](T a, T b, T c) -> T { return c + (a < b ? b - a : a - b); });
  if constexpr (sizeof(T) < 8) {
    table["mul.wide" + type] = on_bits([](T a, T b) -> Wide { return Wide{a} * b; });
  }
  if constexpr (std::is_signed_v<T>) {
    table["abs" + type] = on_bits([](T a) -> T { return a < 0 ? 0 - a : a; });
  }
  if constexpr (sizeof(T) == 4) {
    table["mul24.lo" + type] =
        on_bits([](T a, T b) -> T { return Wide{a << 8 >> 8} * (b << 8 >> 8); });
    table["mul24.hi" + type] =
        on_bits([](T a, T b) -> T { return Wide{a << 8 >> 8} * (b << 8 >> 8) >> 16; });
  }
}

}  // namespace

void add_integer_handlers(HandlerTable& table) {
  add_for_either_sign<u16>(table);
  add_for_either_sign<u32>(table);
  add_for_either_sign<u64>(table);
  add_with_carries<u32>(table);
  add_with_carries<u64>(table);
  add_for_one_sign<u16, u32>(table);
  add_for_one_sign<s16, s32>(table);
  add_for_one_sign<u32, u64>(table);
  add_for_one_sign<s32, s64>(table);
  add_for_one_sign<u64, unsigned __int128>(table);
  add_for_one_sign<s64, __int128>(table);
  table["add.sat.s32"] = on_bits([](s32 a, s32 b) { return saturated(s64{a} + b); });
  table["sub.sat.s32"] = on_bits([](s32 a, s32 b) { return saturated(s64{a} - b); });
}

}  // namespace ptx
