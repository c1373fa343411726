// Comparisons, and the instructions that choose by them.
#include <algorithm>

#include "floats.h"
#include "table.h"

namespace ptx {
namespace {

// The immediate of a comparison has a bit for each outcome that makes it true, in this order: less,
// equal, greater and unordered. The bit after those picks the high float of a pair.
constexpr int kPartBit = 4;

template <class T>
u32 holds(T a, T b, u32 outcomes) {
  const u32 otherwise = std::is_floating_point_v<T> ? (a > b ? 4 : 8) : 4;
  const u32 outcome = a < b ? 1 : a == b ? 2 : otherwise;
  return (outcome & outcomes) != 0 ? 1 : 0;
}

template <class T>
void compare(Registers& registers, const Instruction& instruction, Lanes lanes) {
  const Word* a = registers.words + instruction.source(0);
  const Word* b = registers.words + instruction.source(1);
  const u32 outcomes = static_cast<u32>(instruction.immediate);
  fill<u32>(registers.words + instruction.result(), lanes,
            [&](int lane) { return holds(get<T>(a, lane), get<T>(b, lane), outcomes); });
}

void compare_floats(Registers& registers, const Instruction& instruction, Lanes lanes) {
  const Execution execution{registers, instruction, lanes};
  const FloatMode mode = float_mode(instruction);
  const u32 outcomes = static_cast<u32>(instruction.immediate);
  Floats values[2];
  for (int place = 0; place < 2; ++place) {
    execution.read(place, mode.source, outcomes >> kPartBit & 1, mode.has(kFlushesSources),
                   values[place]);
  }
  fill<u32>(registers.words + instruction.result(), lanes, [&](int lane) {
    return holds(values[0].lanes[lane], values[1].lanes[lane], outcomes);
  });
}

// The lanes in which the comparison holds. Two floats with the same bits compare as their shadows.
template <class T>
Lanes lanes_that_hold(const Registers& registers, const Instruction& instruction, Lanes lanes,
                      u32 outcomes) {
  const Word* a = registers.words + instruction.source(0);
  const Word* b = registers.words + instruction.source(1);
  Lanes found =
      lanes_where([&](int lane) { return holds(get<T>(a, lane), get<T>(b, lane), outcomes) != 0; });
  const Lanes tied = lanes_where([&](int lane) { return get<T>(a, lane) == get<T>(b, lane); });
  for (int lane : LanesOf(tied & lanes)) {
    const int order =
        order_of_shadows(get<std::make_unsigned_t<T>>(a, lane), sizeof(T) / 2,
                         shadows_in_lane(registers, instruction.source(0), sizeof(T), lane),
                         shadows_in_lane(registers, instruction.source(1), sizeof(T), lane));
    found = (found & ~(1u << lane)) | holds(order, 0, outcomes) << lane;
  }
  return found;
}

template <class T>
void compare_exactly(Registers& registers, const Instruction& instruction, Lanes lanes) {
  const u32 outcomes = static_cast<u32>(instruction.immediate);
  const Lanes found = lanes_that_hold<T>(registers, instruction, lanes, outcomes);
  fill<u32>(registers.words + instruction.result(), lanes,
            [&](int lane) { return found >> lane & 1; });
}

// Copies the first source in the lanes `first`, and the second in the others, with their shadows.
void choose_exactly(Registers& registers, const Instruction& instruction, Lanes lanes,
                    Lanes first) {
  for (u32 at = 0; at < 1 + (instruction.wide & 1); ++at) {
    const u32 to = instruction.result() + at;
    for (int place = 0; place < 2; ++place) {
      const u32 from = instruction.source(place) + at;
      const Lanes chosen = lanes & (place == 0 ? first : ~first);
      if (from == to || chosen == 0) {
        continue;
      }
      copy_lanes(registers.words[to], registers.words[from], chosen);
      for (int half = 0; half < 2; ++half) {
        set_shadows(registers.shadows[to].halves[half], registers.shadows[from].halves[half],
                    chosen);
      }
    }
  }
}

void select_exactly(Registers& registers, const Instruction& instruction, Lanes lanes) {
  const u32* predicate = registers.words[instruction.source(2)].lanes;
  const Lanes first = lanes_where([&](int lane) { return predicate[lane] != 0; });
  choose_exactly(registers, instruction, lanes, first);
}

template <class T, u32 kOutcomes>
void take_extreme_exactly(Registers& registers, const Instruction& instruction, Lanes lanes) {
  const Lanes first = lanes_that_hold<T>(registers, instruction, lanes, kOutcomes);
  choose_exactly(registers, instruction, lanes, first);
}

// Gives `t OP c`, and for a second result `!t OP c`. The mode is the table of truth of OP.
void combine_predicates(Registers& registers, const Instruction& instruction, Lanes lanes) {
  const Word tested = registers.words[instruction.source(0)];
  const Word other = registers.words[instruction.source(1)];
  const u32 table = instruction.mode;
  for (u32 place = 0; place < instruction.result_count; ++place) {
    fill<u32>(registers.words + instruction.result(place), lanes, [&](int lane) {
      return table >> (((tested.lanes[lane] ^ place) & 1) << 1 | (other.lanes[lane] & 1)) & 1;
    });
  }
}

// The immediate has a bit for each class that passes: subnormal, normal or zero, infinite and NaN.
void test_class(Registers& registers, const Instruction& instruction, Lanes lanes) {
  const Format format = float_mode(instruction).source;
  const double least = least_normal(format);
  Floats values;
  Execution{registers, instruction, lanes}.read(0, format, 0, false, values);
  fill<u32>(registers.words + instruction.result(), lanes, [&](int lane) {
    const double size = std::fabs(values.lanes[lane]);
    const int found = std::isnan(size)           ? 3
                      : std::isinf(size)         ? 2
                      : size > 0 && size < least ? 0
                                                 : 1;
    return static_cast<u32>(instruction.immediate >> found & 1);
  });
}

template <class T>
void add_for_integer(HandlerTable& table) {
  const std::string type = suffix_of<T>();
  table["setp" + type] = {compare<T>, compare_exactly<T>};
  table["min" + type] = {lanewise([](T a, T b) -> T { return a < b ? a : b; }),
                         take_extreme_exactly<T, 1>};
  table["max" + type] = {lanewise([](T a, T b) -> T { return a > b ? a : b; }),
                         take_extreme_exactly<T, 4>};
}

}  // namespace

void add_comparison_handlers(HandlerTable& table) {
  add_for_integer<u16>(table);
  add_for_integer<s16>(table);
  add_for_integer<u32>(table);
  add_for_integer<s32>(table);
  add_for_integer<u64>(table);
  add_for_integer<s64>(table);
  table["setp.f32"] = {compare<float>, compare_floats};
  table["float.setp"] = for_both_runs(compare_floats);
  table["float.testp"] = for_both_runs(test_class);
  table["combine.pred"] = for_both_runs(combine_predicates);
  table["selp.u32"] = {lanewise([](u32 a, u32 b, u32 c) { return c != 0 ? a : b; }),
                       select_exactly};
  table["selp.u64"] = {lanewise([](u64 a, u64 b, u32 c) { return c != 0 ? a : b; }),
                       select_exactly};
}

}  // namespace ptx
