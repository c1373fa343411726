// Logic, shifts, and the instructions that count, extract and rearrange bits.
#include <algorithm>

#include "lanewise.h"
#include "table.h"

namespace ptx {
namespace {

constexpr u32 kNotFound = ~u32{0};

template <class T>
constexpr u32 kWidth = 8 * sizeof(T);

template <class T>
T shifted_left(T value, u32 count) {
  return count < kWidth<T> ? static_cast<T>(value << (count & (kWidth<T> - 1))) : 0;
}

template <class T>
T shifted_right(T value, u32 count) {
  const T shifted = static_cast<T>(value >> std::min(count, kWidth<T> - 1));
  return std::is_signed_v<T> || count < kWidth<T> ? shifted : 0;
}

template <class T>
T low_bits(u32 count) {
  return ~shifted_left(~T{0}, count);
}

template <class T>
T extracted(T value, u32 start, u32 length) {
  using Bits = std::make_unsigned_t<T>;
  const Bits field = static_cast<Bits>(shifted_right(value, start)) & low_bits<Bits>(length);
  const bool is_negative =
      std::is_signed_v<T> && length != 0 && (shifted_right(field, length - 1) & 1) != 0;
  return static_cast<T>(is_negative ? field | ~low_bits<Bits>(length) : field);
}

template <class T>
T reversed(T value) {
  T result = 0;
  for (u32 bit = 0; bit < kWidth<T>; ++bit) {
    result = result << 1 | (value >> bit & 1);
  }
  return result;
}

// The place of the highest bit that differs from the sign.
template <class T>
u32 highest_bit(T value) {
  using Bits = std::make_unsigned_t<T>;
  const Bits bits = std::cmp_less(value, 0) ? ~value : value;
  return static_cast<u32>(std::bit_width(bits)) - 1;
}

u32 nth_set_bit(u32 mask, u32 start, s32 count) {
  if (count == 0) {
    return (shifted_right(mask, start) & 1) != 0 ? start : kNotFound;
  }
  const s32 step = count > 0 ? 1 : -1;
  for (u32 place = start; place < 32; place += step) {
    if ((mask >> place & 1) != 0 && (count -= step) == 0) {
      return place;
    }
  }
  return kNotFound;
}

u32 permuted_byte(u32 low, u32 high, u32 selector) {
  const u32 byte = ((selector & 4) != 0 ? high : low) >> 8 * (selector & 3) & 0xff;
  return (selector & 8) != 0 ? (byte >> 7) * 0xff : byte;
}

u32 permuted(u32 low, u32 high, u32 selectors) {
  return permuted_byte(low, high, selectors) | permuted_byte(low, high, selectors >> 4) << 8 |
         permuted_byte(low, high, selectors >> 8) << 16 |
         permuted_byte(low, high, selectors >> 12) << 24;
}

// Takes each bit from `if_set` or `if_clear`.
u32 chosen_bits(u32 choice, u32 if_set, u32 if_clear) {
  return (choice & if_set) | (~choice & if_clear);
}

// The mode of a `lop3` is its table of truth.
void look_up_bits(Registers& registers, const Instruction& instruction, Lanes lanes) {
  const u32* a = registers.words[instruction.source(0)].lanes;
  const u32* b = registers.words[instruction.source(1)].lanes;
  const u32* c = registers.words[instruction.source(2)].lanes;
  u32 rows[8];
  for (int row = 0; row < 8; ++row) {
    rows[row] = 0 - (instruction.mode >> row & 1);
  }
  fill<u32>(registers.words + instruction.result(), lanes, [&](int lane) {
    const auto by_b_and_c = [&](const u32* four) {
      return chosen_bits(b[lane], chosen_bits(c[lane], four[3], four[2]),
                         chosen_bits(c[lane], four[1], four[0]));
    };
    return chosen_bits(a[lane], by_b_and_c(rows + 4), by_b_and_c(rows));
  });
}

template <class T>
void add_logic(HandlerTable& table) {
  using Signed = std::make_signed_t<T>;
  const std::string type = suffix_of<T>();
  table["and" + type] = on_bits([](T a, T b) -> T { return a & b; });
  table["or" + type] = on_bits([](T a, T b) -> T { return a | b; });
  table["xor" + type] = on_bits([](T a, T b) -> T { return a ^ b; });
  table["shl" + type] = on_bits([](T a, u32 count) { return shifted_left(a, count); });
  table["shr" + type] = on_bits([](T a, u32 count) { return shifted_right(a, count); });
  table["shr" + suffix_of<Signed>()] =
      on_bits([](Signed a, u32 count) { return shifted_right(a, count); });
}

template <class T>
void add_fields(HandlerTable& table) {
  const std::string type = suffix_of<T>();
  table["bfe" + type] =
      on_bits([](T a, u32 start, u32 length) { return extracted(a, start & 0xff, length & 0xff); });
  table["bfind" + type] = on_bits([](T a) { return highest_bit(a); });
  table["bfind.shiftamt" + type] = on_bits([](T a) {
    const u32 place = highest_bit(a);
    return place == kNotFound ? place : kWidth<T> - 1 - place;
  });
  if constexpr (std::is_unsigned_v<T>) {
    table["bfi" + type] = on_bits([](T field, T into, u32 start, u32 length) -> T {
      const T mask = shifted_left(low_bits<T>(length & 0xff), start & 0xff);
      return (into & ~mask) | (shifted_left(field, start & 0xff) & mask);
    });
    table["popc" + type] = on_bits([](T a) -> u32 { return std::popcount(a); });
    table["clz" + type] = on_bits([](T a) -> u32 { return std::countl_zero(a); });
    table["brev" + type] = on_bits([](T a) { return reversed(a); });
  }
}

}  // namespace

void add_bit_handlers(HandlerTable& table) {
  add_logic<u16>(table);
  add_logic<u32>(table);
  add_logic<u64>(table);
  add_fields<u32>(table);
  add_fields<s32>(table);
  add_fields<u64>(table);
  add_fields<s64>(table);
  table["lop3"] = kOnBits<look_up_bits>;
  table["prmt"] = on_bits([](u32 a, u32 b, u32 c) { return permuted(a, b, c); });
  table["fns"] = on_bits([](u32 a, u32 start, s32 count) { return nth_set_bit(a, start, count); });
  // The decoder has clamped or wrapped the counts of these three.
  table["shf.l"] = on_bits([](u32 low, u32 high, u32 count) {
    return shifted_left(high, count) | shifted_right(low, 32 - count);
  });
  table["shf.r"] = on_bits([](u32 low, u32 high, u32 count) {
    return shifted_right(low, count) | shifted_left(high, 32 - count);
  });
  table["bmsk"] =
      on_bits([](u32 start, u32 length) { return shifted_left(low_bits<u32>(length), start); });
}

}  // namespace ptx
