#include "accesses.h"

#include <algorithm>

namespace ptx {
namespace {

constexpr u16 kUnwritten = 0x7ffa;  // This is UNWRITTEN in `engines/core/records.py`.
constexpr size_t kMostTouchedRuns = size_t{1} << 24;

bool holds_unwritten_pattern(const Area& area, u64 offset) {
  const u64 size = area.unwritten_size;
  const u64 start = offset & ~(size - 1);
  if (size == 0 || start + size > area.size) {
    return false;
  }
  for (u64 at = start; at < start + size; at += 2) {
    u16 half;
    std::memcpy(&half, area.data + at, 2);
    if (half != kUnwritten) {
      return false;
    }
  }
  return true;
}

bool is_being_copied(const Area& area, u64 offset) {
  return area.marks != nullptr && kind_of(area.marks[offset / 4]) == kBeingCopied;
}

Lanes lanes_with_marks(const Target& target) {
  const Mark* marks = target.area->marks;
  Word found = {};
  for (u32 word = 0; word < (target.bytes + 3) / 4; ++word) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      found.lanes[lane] |= marks[target.offsets[lane] / 4 + word];
    }
  }
  return nonzero_lanes(found) & target.lanes;
}

// A bit for each byte that differs.
template <u32 kBytes>
u32 changed_bytes(const u8* before, const u8* after) {
  if constexpr (kBytes > 8) {
    constexpr u32 kHalf = kBytes / 2;
    return changed_bytes<kHalf>(before, after) | changed_bytes<kHalf>(before + kHalf, after + kHalf)
                                                     << kHalf;
  } else {
    u64 first = 0;
    u64 second = 0;
    std::memcpy(&first, before, kBytes);
    std::memcpy(&second, after, kBytes);
    constexpr u64 kLowBits = 0x7f7f'7f7f'7f7f'7f7f;
    const u64 difference = first ^ second;
    const u64 top_bits = (((difference & kLowBits) + kLowBits) | difference) & ~kLowBits;
    return static_cast<u32>((top_bits >> 7) * 0x0102'0408'1020'4080 >> 56);
  }
}

// A struct's padding is unwritten, and so a store to a tensor of raw bytes may be so in part.
void require_written(Warp& warp, const Instruction& instruction, const Target& target, int lane,
                     const Mark* marks) {
  const bool is_partly_written = std::count(marks, marks + target.bytes, 0) != 0;
  for (u32 byte = 0; byte < target.bytes; ++byte) {
    const Mark mark = marks[byte];
    if (mark == 0) {
      continue;
    }
    const bool is_unset = kind_of(mark) == kNeverSet ||
                          warp.block.causes[number_of(mark)].problem == kUnwrittenMemory;
    if (!(is_unset && is_partly_written && target.area->holds_raw_bytes != 0)) {
      report_use(warp, instruction, lane, mark, kUsedAsResult);
    }
  }
}

// What a lane finds in the marks of an array that it is about to overwrite.
struct OldMarks {
  u32 unknown = 0;  // A bit for each byte whose old value means nothing, and so surely changes.
  u32 in_flight = 0;
  u32 copy = 0;  // The instruction of a cp.async that is in flight.
};

OldMarks take_marks(Area& area, u64 offset, u32 bytes) {
  OldMarks old;
  const u32 in_word = ((1u << std::min(bytes, 4u)) - 1) << offset % 4;
  for (u32 at = 0; at < bytes; at += 4) {
    Mark& mark = area.marks[(offset + at) / 4];
    if (mark == 0) {
      continue;
    }
    const u32 covered = (mark & in_word) >> offset % 4 << at;
    if (kind_of(mark) == kBeingCopied) {
      old.in_flight |= covered;
      old.copy = number_of(mark);
    } else {
      old.unknown |= covered;
      mark = on_bytes(mark, mark & ~in_word);
    }
  }
  return old;
}

}  // namespace

Event new_event(Warp& warp, const Instruction& instruction, u32 mode) {
  return {++warp.launch.pass.now, warp.block.place, instruction.index, static_cast<u16>(warp.index),
          static_cast<u16>(mode)};
}

Fault fault_in(Problem problem, const Warp& warp, const Instruction& instruction,
               const Target& target, int lane, u32 byte) {
  const Area& area = *target.area;
  Fault fault = fault_of(problem, warp, instruction, lane);
  fault.in_array = area.space != Space::kGlobal;
  fault.area = fault.in_array ? area.index : target.region;
  fault.offset =
      static_cast<s64>(target.offsets[lane] - fault.actor.thread * area.thread_stride + byte);
  return fault;
}

Mark mark_in_memory(Warp& warp, const Instruction& instruction, const Target& target, int lane,
                    u32 byte) {
  const Area& area = *target.area;
  const u64 offset = target.offsets[lane] + byte;
  Mark mark = 0;
  if (area.marks != nullptr && has_lane(area.marks[offset / 4], offset % 4)) {
    mark = area.marks[offset / 4];
  } else if (holds_unwritten_pattern(area, offset)) {
    mark = make_mark(kNeverStored, 0);
  }
  if (kind_of(mark) == kNeverStored) {
    return explain(warp, fault_in(kUnwrittenMemory, warp, instruction, target, lane, byte));
  }
  if (kind_of(mark) == kBeingCopied) {
    Fault cause = fault_in(kCopyInFlight, warp, instruction, target, lane, byte);
    cause.other.instruction = number_of(mark);
    return explain(warp, cause);
  }
  return mark;
}

void set_mark_in_memory(Area& area, u64 offset, Mark mark) {
  if (mark != 0) {
    Mark& old = area.marks[offset / 4];
    old = on_bytes(mark, old | 1 << offset % 4);
  }
}

Lanes check_read(Warp& warp, const Instruction& instruction, const Target& target,
                 const Event& event, bool may_be_unwritten, Mark (*marks)[kMostAccessBytes]) {
  Area& area = *target.area;
  Conflict conflicts[kWarpSize];
  const Lanes racy =
      RaceCheck(warp, area, event, target.bytes).read(target.lanes, target.offsets, conflicts);
  Lanes suspect = racy;
  if (area.marks != nullptr) {
    suspect |= lanes_with_marks(target);
  } else if (may_be_unwritten && area.unwritten_size != 0) {
    suspect = target.lanes;
  }
  Lanes marked = 0;
  for (int lane : LanesOf(suspect)) {
    const u32 racy_bytes = has_lane(racy, lane) ? conflicts[lane].bytes : 0;
    for (u32 byte = 0; byte < target.bytes; ++byte) {
      Mark& mark = marks[lane][byte];
      if (has_lane(racy_bytes, byte) && !is_being_copied(area, target.offsets[lane] + byte)) {
        Fault cause = fault_in(kRace, warp, instruction, target, lane, byte);
        cause.other = conflicts[lane].other;
        const bool follows_racy_byte = byte % 2 == 1 && has_lane(racy_bytes, byte - 1);
        mark = follows_racy_byte ? marks[lane][byte - 1] : explain(warp, cause);
      } else {
        mark = mark_in_memory(warp, instruction, target, lane, byte);
      }
      marked |= mark != 0 ? lane_bit(lane) : 0;
    }
  }
  return marked;
}

void settle_conflict(Warp& warp, const Instruction& instruction, const Target& target, int lane,
                     const Conflict& conflict) {
  Fault fault = fault_in(kRace, warp, instruction, target, lane, std::countr_zero(conflict.bytes));
  fault.other = conflict.other;
  if (target.area->marks == nullptr) {
    warp.launch.report(fault);
    return;
  }
  const Mark mark = explain(warp, fault);
  for (int byte : LanesOf(conflict.bytes)) {
    set_mark_in_memory(*target.area, target.offsets[lane] + byte, mark);
  }
}

Lanes write_payload(Warp& warp, const Instruction& instruction, const Target& target,
                    const Event& event, const Payload& payload) {
  Area& area = *target.area;
  RaceCheck race(warp, area, event, target.bytes);
  for (int lane : LanesOf(area.marks == nullptr ? payload.marked & target.lanes : 0)) {
    require_written(warp, instruction, target, lane, payload.marks[lane]);
  }
  Lanes changing = 0;
  with_size(target.bytes, [&](auto size) {
    for (int lane : LanesOf(target.lanes)) {
      const u64 offset = target.offsets[lane];
      const OldMarks old = area.marks != nullptr ? take_marks(area, offset, size) : OldMarks{};
      const u32 changed =
          changed_bytes<size>(area.data + offset, payload.bytes[lane]) | old.unknown;
      Conflict conflict = race.write(lane, offset, changed);
      std::memcpy(area.data + offset, payload.bytes[lane], size);
      changing |= changed != 0 ? lane_bit(lane) : 0;
      if (area.marks != nullptr && has_lane(payload.marked, lane)) {
        for (u32 byte = 0; byte < size; ++byte) {
          set_mark_in_memory(area, offset + byte, payload.marks[lane][byte]);
        }
      }
      if ((changed & old.in_flight) != 0) {
        conflict = {old.in_flight, {old.copy, event.block, kEveryWarp}};
      }
      if (conflict.bytes != 0) {
        settle_conflict(warp, instruction, target, lane, conflict);
      }
    }
  });
  warp.launch.pass.changes += changing != 0 ? 1 : 0;
  log_touched(warp, target, event);
  return changing;
}

void observe(Warp& warp, const Instruction& instruction, const Target& target) {
  const bool is_any_released = !warp.block.released.empty() || !warp.launch.pass.released.empty();
  u64 seen = instruction.index;
  for (int lane : LanesOf(target.lanes)) {
    if (is_any_released) {
      acquire(warp, lane, location_of(target, lane));
    }
    for (u32 at = 0; at < target.bytes; at += 8) {
      u64 value = 0;
      std::memcpy(&value, target.area->data + target.offsets[lane] + at,
                  std::min(target.bytes, 8u));
      seen = scramble(seen + location_of(target, lane)) + value;
    }
  }
  warp.has_polled = true;
  warp.block.polls_global_memory |= target.area->space == Space::kGlobal;
  u64& last = warp.last_polls[instruction.index % std::size(warp.last_polls)];
  warp.polls_in_vain |= std::exchange(last, seen) == seen;
}

void log_touched(Warp& warp, const Target& target, const Event& event) {
  const Launch& launch = warp.launch;
  const u64 is_logged = (event.mode & kWrites) != 0 ? launch.logs_writes : launch.logs_reads;
  if (is_logged == 0 || target.area->space != Space::kGlobal) {
    return;
  }
  std::vector<TouchedRun>& runs = warp.launch.pass.touched;
  if (runs.size() > kMostTouchedRuns) {
    throw Fault{.problem = kTooLarge, .actor = {event.instruction, event.block, 0}};
  }
  const size_t first = runs.size();
  for (int lane : LanesOf(target.lanes)) {
    const u64 offset = target.offsets[lane];
    if (runs.size() > first && runs.back().offset + runs.back().length == offset) {
      runs.back().length += target.bytes;
    } else if (runs.size() == first || runs.back().offset != offset) {
      runs.push_back(
          {offset, target.bytes, target.area->index, event.instruction, event.block, event.mode});
    }
  }
}

}  // namespace ptx
