// cp.async. The bytes are copied at once, and stay marked until their thread has waited for them.
#include <algorithm>
#include <utility>

#include "accesses.h"

namespace ptx {
namespace {

constexpr size_t kMostPendingCopies = 1 << 14;  // For one warp.

enum CopySource { kDestination = 0, kSource = 2, kSourceSize = 4, kSourceDisplacement, kSize };

// What the lanes have read so far.
struct Copied {
  Payload payload;
  double shadows[kWarpSize][8];
};

// Reads `bytes` at the offset `at` of each lane's source.
void read_part(Warp& warp, const Instruction& instruction, Lanes lanes, u32 at, u32 bytes,
               Copied& copied) {
  const s64 displacement = get<s64>(warp.words + instruction.source(kSourceDisplacement), 0);
  const Event event = new_event(warp, instruction, kReads);
  Payload& payload = copied.payload;
  Targets targets(warp, instruction, lanes, bytes, kReads, kSource, displacement + at);
  for (Target target; targets.next(target);) {
    bool may_be_unwritten = false;
    for (int lane : LanesOf(target.lanes)) {
      const u8* data = target.area->data + target.offsets[lane];
      std::memcpy(&payload.bytes[lane][at], data, bytes);
      if (target.area->unwritten_size != 0) {
        may_be_unwritten |= bytes == 1 || std::memchr(data, 0xfa, bytes) != nullptr;
      }
      for (u32 byte = 0; warp.shadows != nullptr && byte < bytes; ++byte) {
        if (const double* shadow = shadow_at(*target.area, target.offsets[lane] + byte)) {
          copied.shadows[lane][(at + byte) / 2] = *shadow;
        }
      }
    }
    Mark marks[kWarpSize][kMostAccessBytes];
    for (int lane :
         LanesOf(check_read(warp, instruction, target, event, may_be_unwritten, marks))) {
      if (!has_lane(payload.marked, lane)) {
        std::fill_n(payload.marks[lane], kMostAccessBytes, 0);
        payload.marked |= lane_bit(lane);
      }
      std::copy_n(marks[lane], bytes, &payload.marks[lane][at]);
    }
    log_touched(warp, target, event);
  }
}

// Each lane reads as many bytes as its source size says, and the rest of its payload is zero.
void read_sources(Warp& warp, const Instruction& instruction, Lanes lanes, u32 bytes,
                  Copied& copied) {
  require_unmarked(warp, instruction, instruction.source(kSourceSize), lanes, kUsedAsAddress);
  const Word& sizes = warp.words[instruction.source(kSourceSize)];
  if (const Lanes excess =
          lanes & lanes_where([&](int lane) { return sizes.lanes[lane] > bytes; })) {
    throw fault_of(kBadOperand, warp, instruction, first_lane(excess));
  }
  std::memset(copied.payload.bytes, 0, sizeof copied.payload.bytes);
  for (int lane : LanesOf(warp.shadows != nullptr ? lanes : 0)) {
    std::fill(std::begin(copied.shadows[lane]), std::end(copied.shadows[lane]), kNoShadow);
  }
  const Word* address = warp.words + instruction.source(kSource);
  const u32 displacement = warp.words[instruction.source(kSourceDisplacement)].lanes[0];
  while (lanes != 0) {
    const u32 size = sizes.lanes[first_lane(lanes)];
    const Lanes alike = lanes & lanes_where([&](int lane) { return sizes.lanes[lane] == size; });
    lanes &= ~alike;
    for (int lane : LanesOf(size != 0 && size != bytes ? alike : 0)) {
      if ((address->lanes[lane] + displacement) % bytes != 0) {
        Fault fault = fault_of(kMisaligned, warp, instruction, lane);
        fault.offset = get<s64>(address, lane) + static_cast<s32>(displacement);
        throw fault;
      }
    }
    for (u32 at = 0; at < size; at += std::bit_floor(size - at)) {
      read_part(warp, instruction, alike, at, std::bit_floor(size - at), copied);
    }
  }
}

void start_copy(Warp& warp, const Instruction& instruction, Lanes lanes) {
  const u32 bytes = warp.words[instruction.source(kSize)].lanes[0];
  Copied copied;
  read_sources(warp, instruction, lanes, bytes, copied);
  const Event event = new_event(warp, instruction, kWrites);
  Targets targets(warp, instruction, lanes, bytes, kInWindow, kDestination, instruction.immediate);
  for (Target target; targets.next(target);) {
    Area& area = *target.area;
    const Lanes changing = write_payload(warp, instruction, target, event, copied.payload);
    for (int lane : LanesOf(area.shadows != nullptr ? target.lanes : 0)) {
      std::copy_n(copied.shadows[lane], bytes / 2, shadow_at(area, target.offsets[lane] + 1));
    }
    if (warp.launch.checks_races == 0) {
      continue;
    }
    if (warp.copies.size() == kMostPendingCopies) {
      throw fault_of(kTooLarge, warp, instruction, first_lane(lanes));
    }
    PendingCopy& copy =
        warp.copies.emplace_back(PendingCopy{&instruction, &area, target.lanes, bytes, {}, {}});
    std::copy_n(target.offsets, kWarpSize, copy.offsets);
    std::copy_n(warp.committed_groups, kWarpSize, copy.groups);
    for (int lane : LanesOf(changing)) {
      Mark* marks = area.marks + target.offsets[lane] / 4;
      std::replace(marks, marks + bytes / 4, Mark{0}, make_mark(kBeingCopied, instruction.index));
    }
  }
}

// Ends these lanes' copies, as writes by the given warp.
void finish(Warp& warp, PendingCopy& copy, Lanes lanes, u32 writer) {
  Event event = new_event(warp, *copy.instruction, kWrites);
  event.warp = static_cast<u16>(writer);
  RaceCheck race(warp, *copy.area, event, copy.bytes);
  for (int lane : LanesOf(lanes)) {
    bool was_in_flight = false;
    for (u32 word = 0; word < copy.bytes / 4; ++word) {
      Mark& mark = copy.area->marks[copy.offsets[lane] / 4 + word];
      if (kind_of(mark) == kBeingCopied) {
        was_in_flight = true;
        mark = 0;
      }
    }
    race.finish_copy(lane, copy.offsets[lane], was_in_flight);
  }
  copy.lanes &= ~lanes;
}

void forget_finished(Warp& warp) {
  std::erase_if(warp.copies, [](const PendingCopy& copy) { return copy.lanes == 0; });
}

void commit_group(Warp& warp, const Instruction&, Lanes lanes) {
  for (int lane : LanesOf(lanes)) {
    ++warp.committed_groups[lane];
  }
}

// `immediate` is the number of the newest groups that may stay in flight.
void wait_for_groups(Warp& warp, const Instruction& instruction, Lanes lanes) {
  const u32 spared = static_cast<u32>(instruction.immediate);
  for (PendingCopy& copy : warp.copies) {
    const Lanes due = lanes_where(
        [&](int lane) { return warp.committed_groups[lane] - copy.groups[lane] > spared; });
    if (const Lanes ending = due & copy.lanes & lanes) {
      finish(warp, copy, ending, warp.index);
    }
  }
  forget_finished(warp);
}

// The copies that these lanes have started stay in flight until a thread tests the mbarrier.
void hand_copies_to_mbarrier(Warp& warp, const Instruction& instruction, Lanes lanes) {
  Targets targets(warp, instruction, lanes, 8, instruction.mode, 0, instruction.immediate);
  for (Target target; targets.next(target);) {
    for (PendingCopy& copy : warp.copies) {
      for (int lane : LanesOf(copy.lanes & target.lanes)) {
        copy.mbarriers[location_of(target, lane)] |= lane_bit(lane);
      }
    }
  }
}

// Whoever then sees the mbarrier's phase end is ordered after the copies that it tracks.
void finish_tracked_copies(Warp& owner, u64 location) {
  Pass& pass = owner.launch.pass;
  const u32 writer = owner.index + kCopyEngine;
  Lanes tracked = 0;
  for (PendingCopy& copy : owner.copies) {
    if (const auto found = copy.mbarriers.find(location); found != copy.mbarriers.end()) {
      tracked |= found->second & copy.lanes;
      finish(owner, copy, found->second & copy.lanes, writer);
    }
  }
  forget_finished(owner);
  if (tracked != 0 && !pass.has_race_gap) {
    const Fact copies = {pass.now, owner.block.place, writer, tracked};
    release_to_block(owner, location, pass.graph.add(0, copies, pass.now));
  }
}

void finish_copies_of_mbarrier(Warp& warp, const Instruction& instruction, Lanes lanes) {
  Targets targets(warp, instruction, lanes, 8, instruction.mode, 0, instruction.immediate);
  u64 last = 0;
  for (Target target; targets.next(target);) {
    for (int lane : LanesOf(target.lanes)) {
      if (std::exchange(last, location_of(target, lane)) != location_of(target, lane)) {
        for (Warp& owner : warp.block.warps) {
          finish_tracked_copies(owner, last);
        }
      }
    }
  }
}

}  // namespace

void add_copies(OperationTable& table) {
  table["machine.start_copy"].effect = start_copy;
  table["machine.commit_group"].effect = commit_group;
  table["machine.wait_for_groups"].effect = wait_for_groups;
  table["machine.hand_copies_to_mbarrier"].effect = hand_copies_to_mbarrier;
  table["machine.finish_copies_of_mbarrier"].effect = finish_copies_of_mbarrier;
}

}  // namespace ptx
