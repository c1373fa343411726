// Instructions on the bytes or the halves of a word: dot products, and the video instructions.
#include <algorithm>
#include <cstdlib>

#include "lanewise.h"
#include "packed_integers.h"
#include "table.h"

namespace ptx {
namespace {

// The immediate is the byte of the second source at which its terms start.
template <int kTerms>
void add_products(Registers& registers, const Instruction& instruction, Lanes lanes) {
  const PackedMode mode = packed_mode(instruction);
  const u32* a = registers.words[instruction.source(0)].lanes;
  const u32* b = registers.words[instruction.source(1)].lanes;
  const u32* c = registers.words[instruction.source(2)].lanes;
  const int first = static_cast<int>(instruction.immediate & 2);
  fill<u32>(registers.words + instruction.result(), lanes, [&](int lane) {
    u32 sum = c[lane];
#pragma GCC unroll 4
    for (int term = 0; term < kTerms; ++term) {
      sum += packed_element(a[lane], 32 / kTerms, term, mode.is_a_signed) *
             packed_element(b[lane], 8, first + term, mode.is_b_signed);
    }
    return sum;
  });
}

s32 clamped(s32 value, int width, bool is_signed) {
  const s32 least = is_signed ? -(1 << (width - 1)) : 0;
  return std::clamp(value, least, least + (1 << width) - 1);
}

// `Compute` is also given the immediate, which for `vset` has the outcomes that give 1.
template <class Compute>
void run_video(Registers& registers, const Instruction& instruction, Lanes lanes) {
  const PackedMode mode = packed_mode(instruction);
  const int width = mode.width;
  for (int lane : LanesOf(lanes)) {
    const u32 a = registers.words[instruction.source(0)].lanes[lane];
    const u32 b = registers.words[instruction.source(1)].lanes[lane];
    u32 sum = registers.words[instruction.source(2)].lanes[lane];
    u32 packed = 0;
    for (int place = 0; place < 32 / width; ++place) {
      s32 value = Compute{}(packed_element(a, width, place, mode.is_a_signed),
                            packed_element(b, width, place, mode.is_b_signed),
                            static_cast<s32>(instruction.immediate));
      if (mode.saturates) {
        value = clamped(value, width, mode.is_result_signed);
      }
      sum += value;
      packed |= (value & ((1u << width) - 1)) << width * place;
    }
    registers.words[instruction.result()].lanes[lane] = mode.adds ? sum : packed;
  }
}

template <class Compute>
Handlers video(Compute) {
  return kOnBits<run_video<Compute>>;
}

void pack_saturated(Registers& registers, const Instruction& instruction, Lanes lanes) {
  const PackedMode mode = packed_mode(instruction);
  const int width = mode.width;
  fill<u32>(registers.words + instruction.result(), lanes, [&](int lane) {
    u32 packed = registers.words[instruction.source(2)].lanes[lane];
    for (int place = 0; place < 2; ++place) {
      const s32 value = get<s32>(registers.words + instruction.source(place), lane);
      packed = packed << width | (clamped(value, width, mode.is_result_signed) & ~(~0u << width));
    }
    return packed;
  });
}

}  // namespace

void add_packed_integer_handlers(HandlerTable& table) {
  table["dp4a"] = kOnBits<add_products<4>>;
  table["dp2a"] = kOnBits<add_products<2>>;
  table["cvt.pack"] = kOnBits<pack_saturated>;
  table["vadd"] = video([](s32 a, s32 b, s32) { return a + b; });
  table["vsub"] = video([](s32 a, s32 b, s32) { return a - b; });
  table["vavrg"] = video([](s32 a, s32 b, s32) { return (a + b + (a + b >= 0 ? 1 : 0)) >> 1; });
  table["vabsdiff"] = video([](s32 a, s32 b, s32) { return std::abs(a - b); });
  table["vmin"] = video([](s32 a, s32 b, s32) { return std::min(a, b); });
  table["vmax"] = video([](s32 a, s32 b, s32) { return std::max(a, b); });
  table["vset"] = video([](s32 a, s32 b, s32 outcomes) {
    return outcomes >> (a < b ? 0 : a == b ? 1 : 2) & 1;
  });
}

}  // namespace ptx
