// Runs the blocks of a grid: one at a time, or in turns if they wait for each other.
#include <algorithm>

#include "machine.h"

namespace ptx {
namespace {

// These count instructions once for a warp.
constexpr u64 kBlockTurn = 1 << 17;
constexpr u64 kWorkBetweenReturns = 1 << 19;
constexpr u64 kWorkAfterSuspicion = 1 << 22;

constexpr u64 kMostResidentBytes = u64{2} << 30;

u64 bytes_of_block(const Launch& launch) {
  u64 bytes = sizeof(Block) +
              (launch.threads / kWarpSize + 1) * (sizeof(Warp) + launch.word_count * sizeof(Word));
  for (u64 index = 0; index < launch.array_count; ++index) {
    const ArrayLayout& array = launch.arrays[index];
    bytes += (array.size + u64{32}) * (array.is_shared != 0 ? 2 : launch.threads);
  }
  // Marks double that, and shadows are four times as large as their bits.
  return bytes * (launch.exact != nullptr ? 5 : 2);
}

// No thread of the block can run. Names one that waits, and one that it waits for.
Fault describe_deadlock(const Block& block) {
  const Instruction* code = block.launch.instructions;
  const auto actor_in = [&](const Warp& warp, Lanes lanes) {
    const int lane = first_lane(lanes);
    return actor_of(warp, warp.barrier != kNoBarrier ? *warp.arrivals[lane] : code[warp.pcs[lane]],
                    lane);
  };
  const auto is_split = [](const Warp& warp) { return warp.waiting != 0; };
  const auto is_live = [](const Warp& warp) { return warp.live != 0; };
  auto stuck = std::find_if(block.warps.begin(), block.warps.end(), is_split);
  if (stuck == block.warps.end()) {
    stuck = std::find_if(block.warps.begin(), block.warps.end(), is_live);
  }
  Fault fault{.problem = kDeadlock, .actor = actor_in(*stuck, stuck->live)};
  fault.other = {kEveryWarp, block.place, kEveryWarp};
  for (int lane : LanesOf(stuck->waiting)) {
    if (stuck->pcs[lane] != fault.actor.instruction) {
      fault.other = actor_in(*stuck, lane_bit(lane));
      if (fault.other.instruction < fault.actor.instruction) {
        std::swap(fault.actor, fault.other);
      }
      return fault;
    }
  }
  for (const Warp& warp : block.warps) {
    if (warp.live != 0 && warp.barrier != stuck->barrier) {
      fault.other = actor_in(warp, warp.live);
    }
  }
  return fault;
}

// Returns when the block has ended, has had its share of time, or has a thread that polls in vain.
void take_turn(Block& block) {
  const Pass& pass = block.launch.pass;
  const u64 turn_end = pass.work + kBlockTurn;
  block.polls_global_memory = false;
  bool has_yielded = false;
  while (block.live_warps != 0 && !has_yielded && pass.work < turn_end) {
    bool has_run = false;
    for (u32 index : block.warp_order) {
      Warp& warp = block.warps[index];
      if (warp.barrier == kNoBarrier && (warp.live & ~warp.waiting) != 0) {
        run_warp(warp);
        has_run = true;
        has_yielded |= std::exchange(warp.yielded, 0) != 0;
      }
    }
    if (!has_run) {
      throw describe_deadlock(block);
    }
  }
}

// Blocks that wait are most likely waiting for later ones, so their number doubles.
void start_blocks(Launch& launch) {
  Pass& pass = launch.pass;
  const auto polls = [](const auto& block) { return block->polls_global_memory; };
  const u64 resident = pass.resident.size();
  u64 wanted = 1;
  if (resident != 0) {
    wanted = std::all_of(pass.resident.begin(), pass.resident.end(), polls) ? resident : 0;
  } else if (pass.released.empty()) {
    pass.graph.clear();
  }
  const u64 room = std::min(launch.most_resident, launch.most_in_memory) - resident;
  for (u64 count = std::min({wanted, room, launch.block_count - pass.started}); count != 0;
       --count) {
    if (pass.spare.empty()) {
      pass.spare.push_back(std::make_unique<Block>(launch));
    }
    pass.resident.push_back(std::move(pass.spare.back()));
    pass.spare.pop_back();
    const u64 number = pass.started++;
    pass.resident.back()->start(launch.block_order != nullptr ? launch.block_order[number]
                                                              : static_cast<u32>(number));
    pass.blocks_changed = true;
  }
}

void begin_round(Launch& launch) {
  Pass& pass = launch.pass;
  std::erase(pass.resident, nullptr);
  pass.next_turn = 0;
  start_blocks(launch);
  if (std::exchange(pass.blocks_changed, false)) {
    pass.watchdog = Watchdog();
  } else if (!pass.resident.empty()) {
    pass.watchdog.after_round(launch);
  }
}

void restart(Launch& launch) {
  for (const auto& area : launch.memory.storages) {
    undo_writes(*area);
  }
  launch.pass = Pass();
}

// Starts another pass if this one has missed reads. After a gap, its writes cannot be undone.
bool restarts_for_missed_reads(Launch& launch) {
  if (!std::exchange(launch.hindsight.missed_reads, false) || launch.pass.has_race_gap) {
    return false;
  }
  ++launch.hindsight.restarts;
  restart(launch);
  return true;
}

// Ends a pass. Returns true if it is the last, and false if another has been started.
bool conclude(Launch& launch) {
  Hindsight& hindsight = launch.hindsight;
  if (restarts_for_missed_reads(launch)) {
    return false;
  }
  if (!hindsight.racy_reads.empty() && !hindsight.marks_racy_reads && !launch.pass.has_race_gap) {
    hindsight.marks_racy_reads = true;
    restart(launch);
    return false;
  }
  if (launch.pass.suspected.problem != kNoProblem) {
    throw launch.pass.suspected;
  }
  return true;
}

// Gives the next resident block its turn. Returns whether the pass has gone far enough.
bool next_turn(Launch& launch) {
  Pass& pass = launch.pass;
  if (pass.next_turn == pass.resident.size()) {
    begin_round(launch);
  }
  if (pass.resident.empty()) {
    return true;
  }
  std::unique_ptr<Block>& turn = pass.resident[pass.next_turn++];
  const u64 logged = turn->log.bytes();
  take_turn(*turn);
  pass.history_bytes += turn->log.bytes() - logged;
  pass.has_race_gap |= is_past_race_limits(pass, pass.log);
  const Fault& suspected = pass.suspected;
  bool has_its_block_ended = false;
  if (turn->live_warps == 0) {
    has_its_block_ended = suspected.in_array != 0 && suspected.actor.block == turn->place;
    pass.spare.push_back(std::move(turn));
    pass.blocks_changed = true;
  }
  return suspected.problem != kNoProblem &&
         (has_its_block_ended || pass.work - pass.suspected_at > kWorkAfterSuspicion);
}

}  // namespace

Launch::Launch(const Setup& setup, const Operation* table)
    : Setup(setup),
      operations(table),
      threads(static_cast<u32>(block[0] * block[1] * block[2])),
      memory(resolve) {
  most_in_memory = kMostResidentBytes / bytes_of_block(*this);
  hindsight.recorded_arrays.resize(array_count);
  marked_at_start.assign(word_count, exact != nullptr ? 0 : kAllLanes);
  for (u64 at = 0; at < constant_count; ++at) {
    marked_at_start[constants[at].word] = 0;
  }
  for (const Instruction* step = instructions + prologue_start;
       step < instructions + instruction_count; ++step) {
    for (int place = 0; place < step->result_count; ++place) {
      marked_at_start[step->result(place)] = 0;
      marked_at_start[step->result(place) + (step->wide >> place & 1)] = 0;
    }
  }
}

void Launch::report(const Fault& found) {
  if (!has_lane(static_cast<u32>(waived), found.problem)) {
    if (found.problem != kUnwrittenMemory || checks_races == 0 || hindsight.marks_racy_reads) {
      throw found;
    }
    if (pass.suspected.problem == kNoProblem) {
      pass.suspected = found;
      pass.suspected_at = pass.work;
    }
    return;
  }
  const auto is_alike = [&](const Fault& kept) {
    return kept.problem == found.problem && kept.actor.instruction == found.actor.instruction;
  };
  if (std::none_of(pass.waived.begin(), pass.waived.end(), is_alike)) {
    pass.waived.push_back(found);
  }
}

bool Launch::advance() {
  if (most_in_memory == 0) {
    throw Fault{.problem = kTooLarge};
  }
  for (const u64 first = pass.work; pass.work - first < kWorkBetweenReturns;) {
    bool is_over = true;
    try {
      is_over = next_turn(*this);
    } catch (const Fault& later) {
      // A later fault may only follow from the suspected one.
      if (pass.suspected.problem == kNoProblem || later.problem == kPythonRaised) {
        throw;
      }
    }
    if (is_over) {
      return conclude(*this);
    }
    if (restarts_for_missed_reads(*this)) {
      return false;
    }
  }
  return false;
}

}  // namespace ptx
