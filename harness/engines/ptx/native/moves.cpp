// Moves, special registers, conversions of addresses, and the origins of pointers.
#include "machine.h"

namespace ptx {
namespace {

// Time passes this much faster than instructions run, so that a timed wait soon ends.
constexpr u64 kCyclesPerInstruction = 64;

void move_word(Warp& warp, const Instruction& instruction, u32 to, u32 from, Lanes lanes) {
  copy_lanes(warp.words[to], warp.words[from], lanes);
  const Lanes marked = warp.marked[from] & lanes;
  for (int lane : LanesOf(marked)) {
    set_mark(warp, to, lane, mark_of(warp, instruction, from, lane));
  }
  warp.marked[to] &= ~lanes | marked;
  if (warp.shadows != nullptr && lanes == kAllLanes) {
    warp.shadows[to] = warp.shadows[from];
  } else if (warp.shadows != nullptr) {
    for (int lane : LanesOf(lanes)) {
      warp.shadows[to].halves[0][lane] = warp.shadows[from].halves[0][lane];
      warp.shadows[to].halves[1][lane] = warp.shadows[from].halves[1][lane];
    }
  }
}

// The words of the sources, in order, go to the words of the results.
void move(Warp& warp, const Instruction& instruction, Lanes lanes) {
  int source = instruction.result_count;
  u32 source_word = 0;
  for (int result = 0; result < instruction.result_count; ++result) {
    for (u32 word = 0; word <= (instruction.wide >> result & 1); ++word) {
      move_word(warp, instruction, instruction.result(result) + word,
                instruction.operands[source] + source_word, lanes);
      source_word = source_word == 0 && has_lane(instruction.wide, source) ? 1 : 0;
      source += source_word == 0 ? 1 : 0;
    }
  }
}

// `mode` is the number of bits in each source, and they fill at most one word.
void pack(Registers& registers, const Instruction& instruction, Lanes lanes) {
  const u32 bits = instruction.mode;
  Word packed = {};
  for (int part = 0; part < instruction.source_count; ++part) {
    const Word& source = registers.words[instruction.source(part)];
    for (int lane = 0; lane < kWarpSize; ++lane) {
      packed.lanes[lane] |= (source.lanes[lane] & ((1u << bits) - 1)) << (part * bits);
    }
  }
  copy_lanes(registers.words[instruction.result()], packed, lanes);
}

// A half's shadow travels with its top byte.
void pack_exactly(Registers& registers, const Instruction& instruction, Lanes lanes) {
  pack(registers, instruction, lanes);
  for (int half = 1; half >= 0; --half) {
    const int part = (16 * half + 15) / static_cast<int>(instruction.mode);
    for (int lane : LanesOf(lanes)) {
      registers.shadows[instruction.result()].halves[half][lane] =
          part < instruction.source_count
              ? registers.shadows[instruction.source(part)].halves[0][lane]
              : kNoShadow;
    }
  }
}

void unpack(Registers& registers, const Instruction& instruction, Lanes lanes) {
  const u32 bits = instruction.mode;
  const Word packed = registers.words[instruction.source(0)];
  for (int part = 0; part < instruction.result_count; ++part) {
    fill<u32>(registers.words + instruction.result(part), lanes,
              [&](int lane) { return packed.lanes[lane] >> (part * bits) & ((1u << bits) - 1); });
  }
}

void unpack_exactly(Registers& registers, const Instruction& instruction, Lanes lanes) {
  const WordShadows packed = registers.shadows[instruction.source(0)];
  unpack(registers, instruction, lanes);
  for (int part = 0; part < instruction.result_count; ++part) {
    const u32 end = (part + 1) * instruction.mode;
    WordShadows& shadows = registers.shadows[instruction.result(part)];
    for (int lane : LanesOf(lanes)) {
      shadows.halves[0][lane] = end % 16 == 0 ? packed.halves[end / 16 - 1][lane] : kNoShadow;
      shadows.halves[1][lane] = kNoShadow;
    }
  }
}

// Gives the word of an integer's sign, which extends it to 64 bits.
void sign_of(Registers& registers, const Instruction& instruction, Lanes lanes) {
  const Word* source = registers.words + instruction.source(0);
  fill<s32>(registers.words + instruction.result(), lanes,
            [&](int lane) { return get<s32>(source, lane) >> 31; });
}

// Extends a narrow integer to its whole word. `mode` is that of a load.
void extend(Registers& registers, const Instruction& instruction, Lanes lanes) {
  const Word& source = registers.words[instruction.source(0)];
  const u32 spare = 32 - 8 * element_bytes(instruction.mode);
  const bool is_signed = (instruction.mode & kSigned) != 0;
  fill<u32>(registers.words + instruction.result(), lanes, [&](int lane) {
    const u32 raised = source.lanes[lane] << spare;
    return is_signed ? static_cast<u32>(static_cast<s32>(raised) >> spare) : raised >> spare;
  });
}

void extend_exactly(Registers& registers, const Instruction& instruction, Lanes lanes) {
  extend(registers, instruction, lanes);
  WordShadows& shadows = registers.shadows[instruction.result()];
  for (int lane : LanesOf(lanes)) {
    shadows.halves[0][lane] = registers.shadows[instruction.source(0)].halves[0][lane];
    shadows.halves[1][lane] = kNoShadow;
  }
}

void negate(Registers& registers, const Instruction& instruction, Lanes lanes) {
  const Word& source = registers.words[instruction.source(0)];
  fill<u32>(registers.words + instruction.result(), lanes,
            [&](int lane) { return source.lanes[lane] ^ 1; });
}

// The branches of a brx.idx, and of a call through a pointer, are decided by this.
void differ(Registers& registers, const Instruction& instruction, Lanes lanes) {
  const Word* left = registers.words + instruction.source(0);
  const Word* right = registers.words + instruction.source(1);
  const u64 bits = instruction.wide != 0 ? ~u64{0} : ~u32{0};
  fill<u32>(registers.words + instruction.result(), lanes,
            [&](int lane) { return ((get<u64>(left, lane) ^ get<u64>(right, lane)) & bits) != 0; });
}

// The results of these instructions are never floats, and never marked.
template <class T, class Compute>
void set_integer(Warp& warp, const Instruction& instruction, Lanes lanes, Compute compute) {
  const u32 result = instruction.result();
  fill<T>(warp.words + result, lanes, compute);
  for (u32 word = result; word < result + sizeof(T) / 4; ++word) {
    warp.marked[word] &= ~lanes;
  }
  if (warp.shadows != nullptr) {
    clear_shadows(warp, instruction, lanes);
  }
}

// `decode/special.py` has the same order.
enum Special : u32 {
  kThreadIndex = 0,
  kBlockSize = 3,
  kBlockIndex = 6,
  kGridSize = 9,
  kLaneIndex = 12,
  kWarpIndex,
  kLaneMask,  // `immediate` has bits for the lanes below, the lane itself, and the lanes above.
  kMultiprocessor,
  kMultiprocessors,
  kDynamicSharedBytes,
  kClock,
  kParameters,
  kGridWorkspace,
};

u64 coordinate(u64 place, const u64* extents, u32 axis) {
  for (u32 faster = 0; faster < axis; ++faster) {
    place /= extents[faster];
  }
  return place % extents[axis];
}

u64 uniform_special(Warp& warp, u32 which) {
  Launch& launch = warp.launch;
  if (which >= kLaneIndex) {
    switch (which) {
      case kWarpIndex:
        return warp.index;
      case kMultiprocessor:
        return warp.block.place % launch.multiprocessors;
      case kMultiprocessors:
        return launch.multiprocessors;
      case kDynamicSharedBytes:
        return launch.dynamic_shared_bytes;
      case kClock:
        ++launch.pass.changes;
        return kCyclesPerInstruction * launch.pass.work;
      case kParameters:
        return launch.parameters_address;
      default:
        return launch.grid_workspace;
    }
  }
  if (which >= kGridSize) {
    return launch.grid[which - kGridSize];
  }
  if (which >= kBlockIndex) {
    return coordinate(warp.block.place, launch.grid, which - kBlockIndex);
  }
  return launch.block[which - kBlockSize];
}

void special(Warp& warp, const Instruction& instruction, Lanes lanes) {
  const u32 which = instruction.mode;
  if (which < kBlockSize) {
    set_integer<u64>(warp, instruction, lanes, [&](int lane) {
      return coordinate(warp.index * kWarpSize + lane, warp.launch.block, which);
    });
  } else if (which == kLaneIndex) {
    set_integer<u64>(warp, instruction, lanes, [&](int lane) { return lane; });
  } else if (which == kLaneMask) {
    set_integer<u64>(warp, instruction, lanes, [&](int lane) {
      const Lanes parts[] = {lane_bit(lane) - 1, lane_bit(lane), ~Lanes{1} << lane};
      Lanes mask = 0;
      for (int part : LanesOf(instruction.immediate & 7)) {
        mask |= parts[part];
      }
      return mask;
    });
  } else {
    const u64 value = uniform_special(warp, which);
    set_integer<u64>(warp, instruction, lanes, [&](int) { return value; });
  }
}

// `mode` is the Space in question.
void is_in_space(Warp& warp, const Instruction& instruction, Lanes lanes) {
  const u32 address = instruction.source(0);
  require_unmarked(warp, instruction, address + 1, lanes, kUsedAsAddress);
  set_integer<u32>(warp, instruction, lanes, [&](int lane) {
    const u64 value = get<u64>(warp.words + address, lane);
    const Area* array = value >> 32 == kWindow ? warp.block.array_near(value) : nullptr;
    return (array != nullptr ? array->space : Space::kGlobal) ==
           static_cast<Space>(instruction.mode);
  });
}

// The source is a value that was loaded, and may be a pointer.
void find_origin(Warp& warp, const Instruction& instruction, Lanes lanes) {
  u64 previous = 0;
  Origin origin = 0;
  for (int lane : LanesOf(lanes)) {
    const u64 address = get<u64>(warp.words + instruction.source(0), lane);
    if (std::exchange(previous, address) != address) {
      origin = warp.launch.memory.origin_of_root(address);
    }
    warp.words[instruction.result()].lanes[lane] = origin;
  }
}

// A pointer argument has its own origin, even if its tensor is empty or overlaps another.
void find_parameter_origin(Warp& warp, const Instruction& instruction, Lanes lanes) {
  const u32 region = warp.launch.parameter_regions[instruction.immediate / 8];
  if (region == 0) {
    return find_origin(warp, instruction, lanes);
  }
  const Origin origin = warp.launch.memory.origin_of_region(region);
  fill<u32>(warp.words + instruction.result(), lanes, [&](int) { return origin; });
}

// `immediate` is the sign of the second origin.
void add_origins(Warp& warp, const Instruction& instruction, Lanes lanes) {
  const Word& left = warp.words[instruction.source(0)];
  const Word& right = warp.words[instruction.source(1)];
  const u32 sign = static_cast<u32>(instruction.immediate);
  fill<u32>(warp.words + instruction.result(), lanes,
            [&](int lane) { return left.lanes[lane] + sign * right.lanes[lane]; });
}

void select_origin(Warp& warp, const Instruction& instruction, Lanes lanes) {
  Word chosen = warp.words[instruction.source(1)];
  blend_lanes(chosen, warp.words[instruction.source(0)],
              nonzero_lanes(warp.words[instruction.source(2)]));
  copy_lanes(warp.words[instruction.result()], chosen, lanes);
}

// The source is a copy of the divisor of a division that has just given the result.
void mark_zero_divisors(Warp& warp, const Instruction& instruction, Lanes lanes) {
  const Word* divisor = warp.words + instruction.source(0);
  const u64 bits = ~u64{0} >> (64 - instruction.mode);
  for (int lane : LanesOf(
           lanes & lanes_where([&](int each) { return (get<u64>(divisor, each) & bits) == 0; }))) {
    const Mark earlier = mark_of(warp, instruction, instruction.result(), lane);
    const Mark mark =
        earlier != 0 ? earlier : explain(warp, fault_of(kZeroDivisor, warp, instruction, lane));
    for (u32 word = 0; mark != 0 && word <= (instruction.wide & 1); ++word) {
      set_mark(warp, instruction.result() + word, lane, on_bytes(mark, kMarkedBytes));
    }
  }
}

}  // namespace

void add_moves(OperationTable& table) {
  table["machine.move"].effect = move;
  table["machine.address"].effect = move;  // This gives the address of a variable.
  table["machine.negate"].compute = {negate};
  table["machine.extend"].compute = {extend, extend_exactly};
  table["machine.differ"].compute = {differ};
  table["machine.pack"].compute = {pack, pack_exactly};
  table["machine.unpack"].compute = {unpack, unpack_exactly};
  table["machine.sign_of"].compute = {sign_of};
  table["machine.special"].effect = special;
  table["machine.is_in_space"].effect = is_in_space;
  table["machine.find_origin"].effect = find_origin;
  table["machine.find_parameter_origin"].effect = find_parameter_origin;
  table["machine.add_origins"].effect = add_origins;
  table["machine.select_origin"].effect = select_origin;
  table["machine.mark_zero_divisors"].effect = mark_zero_divisors;
}

}  // namespace ptx
