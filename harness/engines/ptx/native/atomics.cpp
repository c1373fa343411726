// Atomic updates, and the arrivals at an mbarrier, which are updates too.
//
// The sources are the address, its origin, the operand, and the new value of a compare-and-swap.
#include <algorithm>

#include "accesses.h"
#include "compute/formats.h"
#include "exact/memory.h"
#include "updates.h"

namespace ptx {
namespace {

u64 updated_floats(u32 mode, u64 old, u64 operand, Space space) {
  const Update update = update_of(mode);
  if (operand_of(mode) == kFloat64) {
    return std::bit_cast<u64>(
        combine_floats(update, std::bit_cast<double>(old), std::bit_cast<double>(operand)));
  }
  if (operand_of(mode) == kFloat32) {
    // A card flushes subnormals in global memory, and keeps them in shared memory.
    const auto flush = [&](float value) {
      return space == Space::kGlobal ? flushed(value) : value;
    };
    const float result = combine_floats(update, flush(float_of(static_cast<u32>(old))),
                                        flush(float_of(static_cast<u32>(operand))));
    return bits_of(with_canonical_nan(flush(result)));
  }
  const Format format = operand_of(mode) == kHalf ? Format::kHalf : Format::kBfloat;
  u64 packed = 0;
  for (u32 shift = 0; shift < 8 * element_bytes(mode); shift += 16) {
    const double left = widen(format, old >> shift & 0xffff);
    const double right = widen(format, operand >> shift & 0xffff);
    packed |= narrow(format, combine_floats(update, left, right)) << shift;
  }
  return packed;
}

// The low word of an mbarrier counts the arrivals still due. Its high word has those of a whole
// phase, and the parity of the phase in its top bit.
u64 after_arrivals(u64 state, u32 arrivals, bool drops) {
  const u32 due = static_cast<u32>(state) - arrivals;
  const u32 high = static_cast<u32>(state >> 32) - (drops ? arrivals : 0);
  if (due != 0) {
    return u64{high} << 32 | due;
  }
  return u64{high ^ kSignBit} << 32 | (high & ~kSignBit);
}

u64 updated(u32 mode, u64 old, u64 operand, u64 replacement, Space space) {
  if (operand_of(mode) != kInteger) {
    return updated_floats(mode, old, operand, space);
  }
  const u64 sign = (mode & kSigned) != 0 ? u64{1} << (8 * element_bytes(mode) - 1) : 0;
  const bool is_less = (operand ^ sign) < (old ^ sign);
  switch (update_of(mode)) {
    case kAdd:
      return old + operand;
    case kMin:
      return is_less ? operand : old;
    case kMax:
      return is_less ? old : operand;
    case kAnd:
      return old & operand;
    case kOr:
      return old | operand;
    case kXor:
      return old ^ operand;
    case kIncrement:
      return old >= operand ? 0 : old + 1;
    case kDecrement:
      return old == 0 || old > operand ? operand : old - 1;
    case kExchange:
      return operand;
    case kCompareAndSwap:
      return old == operand ? replacement : old;
    default:
      return after_arrivals(old, static_cast<u32>(operand), update_of(mode) == kArriveAndDrop);
  }
}

// One lane's update of one element.
class LaneUpdate {
 public:
  LaneUpdate(Warp& warp, const Instruction& instruction, const Target& target, int lane)
      : warp_(warp),
        instruction_(instruction),
        target_(target),
        area_(*target.area),
        lane_(lane),
        offset_(target.offsets[lane]) {}

  void run(RaceCheck& race) {
    const u32 bytes = target_.bytes;
    const Update update = update_of(instruction_.mode);
    u64 old = 0;
    std::memcpy(&old, area_.data + offset_, bytes);
    const u64 operand = source(2);
    const u64 replacement = update == kCompareAndSwap ? source(3) : 0;
    u64 value = updated(instruction_.mode, old, operand, replacement, area_.space);
    if (warp_.shadows != nullptr) {
      value = update_shadows(warp_, instruction_, target_, lane_, old, value);
    }
    const Mark old_mark = mark_in_element();
    const bool changes = std::memcmp(&old, &value, bytes) != 0;
    const Conflict conflict = race.atomic(lane_, offset_, changes ? 1 : 0);
    std::memcpy(area_.data + offset_, &value, bytes);
    warp_.launch.pass.changes += changes ? 1 : 0;
    leave_mark(operand_mark_ != 0 || update == kExchange ? operand_mark_ : old_mark);
    if (conflict.bytes != 0) {
      settle_conflict(warp_, instruction_, target_, lane_, conflict);
    }
    if (instruction_.result_count == 1) {
      const bool is_racy = conflict.bytes != 0 && area_.marks != nullptr;
      give_result(old, is_racy ? mark_in_element() : old_mark);
    }
  }

 private:
  u64 source(int place) {
    const u32 word = instruction_.source(place);
    const u32 bytes = target_.bytes;
    for (u32 half = 0; half < (bytes + 3) / 4; ++half) {
      if (has_lane(warp_.marked[word + half], lane_)) {
        const Mark mark = mark_of(warp_, instruction_, word + half, lane_);
        operand_mark_ = (mark & (bytes == 2 ? 3 : kMarkedBytes)) != 0 ? mark : operand_mark_;
      }
    }
    return get<u64>(warp_.words + word, lane_) & ~u64{0} >> (64 - 8 * bytes);
  }

  Mark mark_in_element() {
    Mark mark = 0;
    const bool may_be_marked = area_.marks != nullptr || area_.unwritten_size != 0;
    for (u32 byte = 0; may_be_marked && mark == 0 && byte < target_.bytes; byte += 2) {
      mark = mark_in_memory(warp_, instruction_, target_, lane_, byte);
    }
    return mark;
  }

  void leave_mark(Mark mark) {
    if (area_.marks == nullptr) {
      if (mark != 0) {
        report_use(warp_, instruction_, lane_, mark, kUsedAsResult);
      }
      return;
    }
    for (u64 offset = offset_; offset < offset_ + target_.bytes; ++offset) {
      Mark& old = area_.marks[offset / 4];
      old = on_bytes(old, old & ~(1u << offset % 4));
      set_mark_in_memory(area_, offset, mark);
    }
  }

  void give_result(u64 old, Mark mark) {
    for (u32 half = 0; half < (target_.bytes + 3) / 4; ++half) {
      const u32 word = instruction_.result() + half;
      warp_.words[word].lanes[lane_] = static_cast<u32>(old >> 32 * half);
      set_mark(warp_, word, lane_, mark != 0 ? on_bytes(mark, kMarkedBytes) : 0);
    }
  }

  Warp& warp_;
  const Instruction& instruction_;
  const Target& target_;
  Area& area_;
  int lane_;
  u64 offset_;
  Mark operand_mark_ = 0;
};

void update_atomically(Warp& warp, const Instruction& instruction, Lanes lanes) {
  const u32 mode = instruction.mode;
  if ((mode & kReleases) != 0) {
    fence(warp, lanes, (mode & kBlockScope) != 0);
  }
  warp.order.just_fenced &= ~lanes;
  const Event event = new_event(warp, instruction, mode);
  const u64 shuffle = warp.launch.shuffle;
  const int turn = shuffle != 0 ? static_cast<int>(scramble(shuffle + event.time) % kWarpSize) : 0;
  Targets targets(warp, instruction, lanes, element_bytes(mode), mode, 0, instruction.immediate);
  for (Target target; targets.next(target);) {
    RaceCheck race(warp, *target.area, event, target.bytes);
    if ((mode & kObserves) != 0) {
      observe(warp, instruction, target);
    }
    for (int turned : LanesOf(std::rotr(target.lanes, turn))) {
      const int lane = (turned + turn) % kWarpSize;
      LaneUpdate(warp, instruction, target, lane).run(race);
      if (warp.block.has_knowledge) {
        release(warp, lane, location_of(target, lane), true);
      }
    }
    log_touched(warp, target, event);
  }
}

// The sources are the high word of an mbarrier, and a word that has a parity at the bit `mode`.
void has_phase_ended(Registers& registers, const Instruction& instruction, Lanes lanes) {
  const Word& state = registers.words[instruction.source(0)];
  const Word& phase = registers.words[instruction.source(1)];
  fill<u32>(registers.words + instruction.result(), lanes, [&](int lane) {
    return (state.lanes[lane] >> 31 ^ phase.lanes[lane] >> instruction.mode) & 1;
  });
}

}  // namespace

void add_atomics(OperationTable& table) {
  table["machine.atomic"].effect = update_atomically;
  table["machine.has_phase_ended"].compute = {has_phase_ended};
}

}  // namespace ptx
