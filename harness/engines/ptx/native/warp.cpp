// The interpreter's loop, with divergence and reconvergence.
//
// Each lane has its own program counter, and those with the lowest one run first. That joins most
// paths where they meet. A shuffle, a vote or a barrier waits for its members wherever they are.
#include <algorithm>

#include "machine.h"

namespace ptx {
namespace {

constexpr u64 kTurnInstructions = 1 << 15;
constexpr u32 kNoPc = ~u32{0};

void park(Warp& warp, Lanes lanes, u32 pc) {
  for (int lane : LanesOf(lanes)) {
    warp.pcs[lane] = pc;
  }
}

u32 lowest_pc(const Warp& warp, Lanes lanes) {
  u32 lowest = kNoPc;
  for (int lane : LanesOf(lanes)) {
    lowest = std::min(lowest, warp.pcs[lane]);
  }
  return lowest;
}

inline void compute(Warp& warp, const Instruction& instruction, Lanes lanes,
                    const Handlers& handlers) {
  if (warp.shadows != nullptr) {
    if (handlers.run_exactly != nullptr) {
      handlers.run_exactly(warp, instruction, lanes);
    } else {
      handlers.run(warp, instruction, lanes);
      clear_shadows(warp, instruction, lanes);
    }
    return;
  }
  Lanes* marked = warp.marked.data();
  const int results = instruction.result_count;
  Lanes suspect = 0;
  for (int place = results; place < results + instruction.source_count; ++place) {
    const u32 word = instruction.operands[place];
    suspect |= marked[word] | marked[word + (instruction.wide >> place & 1)];
  }
  if ((suspect & lanes) != 0) [[unlikely]] {
    compute_marked(warp, instruction, lanes, suspect & lanes, handlers.run);
    return;
  }
  for (int place = 0; place < results; ++place) {
    const u32 word = instruction.operands[place];
    marked[word] &= ~lanes;
    marked[word + (instruction.wide >> place & 1)] &= ~lanes;
  }
  handlers.run(warp, instruction, lanes);
}

inline void perform(Warp& warp, const Instruction& instruction, const Operation& operation,
                    Lanes lanes) {
  if (operation.compute.run != nullptr) {
    compute(warp, instruction, lanes, operation.compute);
  } else {
    operation.effect(warp, instruction, lanes);
  }
}

// A marked guard decides only the results of an instruction that has no other effect.
void run_under_marked_guard(Warp& warp, const Instruction& instruction, const Operation& operation,
                            Lanes active, Lanes lanes) {
  const Lanes unsure = warp.marked[instruction.guard] & active;
  Mark marks[kWarpSize];
  for (int lane : LanesOf(unsure)) {
    marks[lane] = mark_of(warp, instruction, instruction.guard, lane);
  }
  if (lanes != 0) {
    perform(warp, instruction, operation, lanes);
  }
  for (int place = 0; place < instruction.result_count; ++place) {
    for (u32 word = 0; word <= (instruction.wide >> place & 1); ++word) {
      for (int lane : LanesOf(unsure)) {
        set_mark(warp, instruction.result(place) + word, lane, on_bytes(marks[lane], kMarkedBytes));
      }
    }
  }
}

Lanes mask_of(const Warp& warp, const Instruction& instruction, int lane) {
  if ((instruction.flags & kWholeWarp) != 0) {
    return kAllLanes;
  }
  return warp.words[instruction.source(instruction.source_count - 1)].lanes[lane];
}

// A lane that is not in its own mask meets nobody.
Lanes members_of(const Warp& warp, const Instruction& instruction, int lane) {
  const Lanes mask = mask_of(warp, instruction, lane);
  return has_lane(mask, lane) ? mask : lane_bit(lane);
}

// What such a lane gets is unspecified.
void mark_outsider(Warp& warp, const Instruction& instruction, int lane) {
  Fault cause = fault_of(kAbsentLane, warp, instruction, lane);
  cause.other = cause.actor;
  for (int place = 0; place < instruction.result_count; ++place) {
    set_mark(warp, instruction.result(place), lane, explain(warp, cause));
  }
}

void hold(Warp& warp, const Meeting& meeting) {
  const int first = first_lane(meeting.lanes);
  const Instruction& instruction = *meeting.at[first];
  const Operation& operation = warp.launch.operations[instruction.handler];
  if (operation.collective != nullptr) {
    operation.collective(warp, meeting);
    return;
  }
  if (meeting.lanes != kAllLanes) {
    Fault fault = fault_of(kDeadlock, warp, instruction, first);
    fault.other = {kNoPc, fault.actor.block, warp.index * kWarpSize + first_lane(~meeting.lanes)};
    throw fault;
  }
  perform(warp, instruction, operation, kAllLanes);
  warp.order.converged.add(kAllLanes, warp.live, warp.launch.pass.now);
}

// Holds each meeting whose members have all come or exited, and lets them go on.
void hold_ready_meetings(Warp& warp) {
  const Instruction* code = warp.launch.instructions;
  for (Lanes rest = warp.waiting; rest != 0 && warp.barrier == kNoBarrier;) {
    const int leader = first_lane(rest);
    const Instruction& first = code[warp.pcs[leader]];
    const Lanes members = members_of(warp, first, leader);
    const bool is_outsider = members != mask_of(warp, first, leader);
    Meeting meeting{0, {}};
    for (int lane : LanesOf(warp.waiting & members)) {
      const Instruction& own = code[warp.pcs[lane]];
      const bool is_alike = own.handler == first.handler && own.mode == first.mode &&
                            (own.flags & kWholeWarp) == 0 && members_of(warp, own, lane) == members;
      if (&own == &first || is_alike) {
        meeting.lanes |= lane_bit(lane);
        meeting.at[lane] = &own;
      }
    }
    rest &= ~meeting.lanes;
    if ((members & warp.live & ~meeting.lanes) == 0) {
      warp.waiting &= ~meeting.lanes;
      for (int lane : LanesOf(meeting.lanes)) {
        ++warp.pcs[lane];
      }
      hold(warp, meeting);
      if (is_outsider) {
        mark_outsider(warp, first, leader);
      }
    }
  }
}

// Returns whether all members were among `lanes`, so that they can run on without being parked.
bool meet_at_once(Warp& warp, const Instruction& instruction, Lanes lanes) {
  Lanes members = kAllLanes;
  if ((instruction.flags & kWholeWarp) == 0) {
    const u32 mask = instruction.source(instruction.source_count - 1);
    require_unmarked(warp, instruction, mask, lanes, kUsedAsBranch);
    members = warp.words[mask].lanes[first_lane(lanes)];
    if ((lanes_where([&](int lane) { return warp.words[mask].lanes[lane] ^ members; }) & lanes) !=
        0) {
      return false;
    }
  }
  if ((members & warp.live) != lanes) {
    return false;
  }
  Meeting meeting;
  meeting.lanes = lanes;
  std::fill_n(meeting.at, kWarpSize, &instruction);
  hold(warp, meeting);
  return true;
}

// Runs the active lanes from `pc` until they split, stop, or reach `others`, where more lanes are.
void run_lanes(Warp& warp, const Lanes active, u32 pc, const u32 others, const u64 turn_end,
               bool has_lingered) {
  Launch& launch = warp.launch;
  Pass& pass = launch.pass;
  const Instruction* const code = launch.instructions;
  const Operation* const operations = launch.operations;
  u8* const reached = launch.reached;
  for (; pc < others; ++pc) {
    const Instruction& instruction = code[pc];
    const Operation& operation = operations[instruction.handler];
    reached[pc] = 1;
    ++pass.work;
    pass.statements += (instruction.flags & kStartsStatement) != 0 ? 1 : 0;
    Lanes lanes = active;
    if ((instruction.flags & kGuarded) != 0) {
      const Lanes holding = nonzero_lanes(warp.words[instruction.guard]);
      lanes &= (instruction.flags & kNegated) != 0 ? ~holding : holding;
      if ((warp.marked[instruction.guard] & active) != 0) [[unlikely]] {
        if ((instruction.flags & kOnlySetsResults) != 0) {
          run_under_marked_guard(warp, instruction, operation, active, lanes);
          continue;
        }
        require_unmarked(warp, instruction, instruction.guard, active, kUsedAsBranch);
      }
      if (lanes == 0) {
        continue;
      }
    }
    if ((instruction.flags & kWholeWarp) != 0 || operation.collective != nullptr) {
      if (!meet_at_once(warp, instruction, lanes)) {
        park(warp, active, pc + 1);
        park(warp, lanes, pc);
        warp.waiting |= lanes;
        return hold_ready_meetings(warp);
      }
      if (warp.barrier != kNoBarrier) {
        return park(warp, active, pc + 1);
      }
    } else if (operation.control == Control::kNone) [[likely]] {
      perform(warp, instruction, operation, lanes);
    } else if (operation.control == Control::kBranch) {
      const u32 target = static_cast<u32>(instruction.immediate);
      bool stops = lanes != active;
      if (target <= pc) {
        ++warp.trips;
        ++pass.trips;
        warp.last_loop = pc;
        const bool is_late = pass.work >= turn_end;
        if (std::exchange(warp.polls_in_vain, false) || (is_late && warp.has_polled)) {
          warp.yielded |= lanes;
          stops = true;
        }
        stops |= is_late;
      }
      if (stops) {
        park(warp, active & ~lanes, pc + 1);
        return park(warp, lanes, target);
      }
      pc = target - 1;
    } else if (operation.control == Control::kExit) {
      park(warp, active & ~lanes, pc + 1);
      warp.live &= ~lanes;
      return hold_ready_meetings(warp);
    } else {
      if (!std::exchange(has_lingered, false) && (warp.live & ~active) != 0) {
        warp.lingering |= active;
        break;
      }
      fill<u32>(warp.words + instruction.result(), lanes, [&](int) { return lanes; });
      warp.marked[instruction.result()] &= ~lanes;
    }
  }
  park(warp, active, pc);
}

}  // namespace

void blend_lanes(Word& to, const Word& from, Lanes lanes) {
  static constexpr Word kBits = [] {
    Word bits{};
    for (int lane = 0; lane < kWarpSize; ++lane) {
      bits.lanes[lane] = Lanes{1} << lane;
    }
    return bits;
  }();
  const Word source = from;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const u32 taken = (lanes & kBits.lanes[lane]) != 0 ? ~u32{0} : 0;
    to.lanes[lane] = (source.lanes[lane] & taken) | (to.lanes[lane] & ~taken);
  }
}

void clear_shadows(Warp& warp, const Instruction& instruction, Lanes lanes) {
  for (int place = 0; place < instruction.result_count; ++place) {
    for (u32 word = 0; word <= (instruction.wide >> place & 1); ++word) {
      WordShadows& shadows = warp.shadows[instruction.result(place) + word];
      for (int lane : LanesOf(lanes)) {
        shadows.halves[0][lane] = kNoShadow;
        shadows.halves[1][lane] = kNoShadow;
      }
    }
  }
}

void run_warp(Warp& warp) {
  Pass& pass = warp.launch.pass;
  const u64 turn_end = pass.work + kTurnInstructions;
  warp.has_polled = false;
  while (warp.barrier == kNoBarrier && pass.work < turn_end) {
    const Lanes ready = warp.live & ~warp.waiting & ~warp.yielded;
    if (ready == 0) {
      break;
    }
    const Lanes eager = ready & ~warp.lingering;
    const u32 pc = lowest_pc(warp, eager != 0 ? eager : ready);
    const Lanes active = ready & lanes_where([&](int lane) { return warp.pcs[lane] == pc; });
    const Lanes ahead = ready & lanes_where([&](int lane) { return warp.pcs[lane] > pc; });
    warp.lingering &= ~active;
    const u64 before = pass.statements;
    run_lanes(warp, active, pc, lowest_pc(warp, ahead), turn_end, eager == 0);
    pass.thread_instructions += (pass.statements - before) * std::popcount(active);
  }
  if (warp.live == 0) {
    leave_barriers(warp);
  }
}

}  // namespace ptx
