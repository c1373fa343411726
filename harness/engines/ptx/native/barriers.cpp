// The barriers of a block. A warp arrives once all of its threads have come or exited, and a warp
// whose threads have all exited is not waited for, as on a card.
#include <algorithm>

#include "machine.h"

namespace ptx {
namespace {

enum BarrierMode : u32 {
  kCounts = 1,  // The two lowest bits say what a reduction gives.
  kHoldsForAll = 2,
  kHoldsForAny = 3,
  kOnlyArrives = 4,
  kAligned = 8,      // All threads of a warp must be at the same instruction.
  kWholeBlock = 16,  // It has no count of threads.
};

enum BarrierSource { kNumber, kThreadCount, kPredicate };

constexpr KnowledgeKind kKinds[] = {kAcquired, kFencedForBlock, kFencedForDevice};

bool is_syncthreads(const Instruction* instruction) {
  return (instruction->mode & kAligned) != 0 && (instruction->mode & kWholeBlock) != 0;
}

void give_reduction(Warp& warp, const Barrier& barrier) {
  for (int lane : LanesOf(warp.live)) {
    const Instruction& instruction = *warp.arrivals[lane];
    const u32 outcomes[] = {0, barrier.holding, barrier.holding == barrier.threads,
                            barrier.holding != 0};
    if (instruction.result_count == 1) {
      warp.words[instruction.result()].lanes[lane] = outcomes[instruction.mode & 3];
      set_mark(warp, instruction.result(), lane, barrier.mark);
    }
  }
}

// Warps may each have a __syncthreads of their own, as those with different jobs do. But if one
// then exits while another has a barrier left, it had skipped one, and they were out of step.
void check_pairing(Block& block, int number) {
  const Warp* first = nullptr;
  for (const Warp& warp : block.warps) {
    if (first == nullptr && warp.barrier == number) {
      first = &warp;
    }
  }
  const auto arrival_of = [](const Warp& warp) { return warp.arrivals[first_lane(warp.live)]; };
  if (first == nullptr || !is_syncthreads(arrival_of(*first))) {
    return;
  }
  for (Warp& warp : block.warps) {
    if (warp.live == 0 && block.mispairing.problem != kNoProblem) {
      Fault fault = block.mispairing;
      if (fault.actor.thread / kWarpSize == warp.index) {
        std::swap(fault.actor, fault.other);
      }
      if (fault.other.thread / kWarpSize == warp.index) {
        throw fault;
      }
    }
    if (warp.barrier == number && block.mispairing.problem == kNoProblem &&
        arrival_of(warp) != arrival_of(*first) && is_syncthreads(arrival_of(warp))) {
      block.mispairing =
          fault_of(kSkippedBarrier, *first, *arrival_of(*first), first_lane(first->live));
      block.mispairing.other = actor_of(warp, *arrival_of(warp), first_lane(warp.live));
    }
  }
}

void release_if_complete(Block& block, int number) {
  Barrier& barrier = block.barriers[number];
  const u32 expected = barrier.expected != 0 ? barrier.expected : block.live_warps;
  if (barrier.arrived == 0 || barrier.arrived < expected) {
    return;
  }
  check_pairing(block, number);
  Pass& pass = block.launch.pass;
  if (barrier.expected == 0 && !barrier.has_absent_warps) {
    block.barrier_time = pass.now;
    block.log.clear();
  }
  for (Warp& warp : block.warps) {
    if (warp.barrier == number) {
      warp.barrier = kNoBarrier;
      if (barrier.threads != 0) {
        give_reduction(warp, barrier);
      }
      for (KnowledgeKind kind : kKinds) {
        learn(warp, kind, warp.live, barrier.knowledge[kind]);
      }
    }
  }
  barrier = Barrier{};
}

void count_votes(Warp& warp, const Meeting& meeting, Barrier& barrier) {
  for (int lane : LanesOf(meeting.lanes)) {
    const u32 word = meeting.at[lane]->source(kPredicate);
    ++barrier.threads;
    barrier.holding += warp.words[word].lanes[lane] != 0 ? 1 : 0;
    if (const Mark mark = mark_of(warp, *meeting.at[lane], word, lane); mark != 0) {
      barrier.mark = on_bytes(mark, kMarkedBytes);
    }
  }
}

// The value of an operand that all lanes must agree on.
u32 common_operand(Warp& warp, const Meeting& meeting, BarrierSource place) {
  const int first = first_lane(meeting.lanes);
  const Instruction& instruction = *meeting.at[first];
  const u32 value = warp.words[instruction.source(place)].lanes[first];
  require_unmarked(warp, instruction, instruction.source(place), lane_bit(first), kUsedAsBranch);
  for (int lane : LanesOf(meeting.lanes)) {
    const Instruction& own = *meeting.at[lane];
    const bool is_apart = &own != &instruction && (instruction.mode & kAligned) != 0;
    if (is_apart || warp.words[own.source(place)].lanes[lane] != value) {
      Fault fault =
          fault_of(is_apart ? kDivergentBarrier : kNotSupported, warp, instruction, first);
      fault.other = actor_of(warp, own, lane);
      throw fault;
    }
  }
  return value;
}

void arrive(Warp& warp, const Meeting& meeting) {
  Block& block = warp.block;
  const Instruction& instruction = *meeting.at[first_lane(meeting.lanes)];
  const u32 number = common_operand(warp, meeting, kNumber);
  const u32 threads = common_operand(warp, meeting, kThreadCount);
  if (number >= kBarriers || threads % kWarpSize != 0) {
    throw fault_of(kBadOperand, warp, instruction, first_lane(meeting.lanes));
  }
  Barrier& barrier = block.barriers[number];
  barrier.expected = threads / kWarpSize == block.warps.size() ? 0 : threads / kWarpSize;
  ++barrier.arrived;
  if ((instruction.mode & 3) != 0) {
    count_votes(warp, meeting, barrier);
  }
  synchronise_lanes(warp, meeting.lanes);
  Pass& pass = warp.launch.pass;
  for (KnowledgeKind kind : kKinds) {
    // What a barrier of the whole block orders is said by its time alone.
    const bool passes_own_accesses = kind == kAcquired && (instruction.mode & kWholeBlock) == 0;
    const Knowledge known = passes_own_accesses ? past_of(warp, kAllLanes)
                                                : joined_knowledge(warp, kind, meeting.lanes);
    barrier.knowledge[kind] = pass.graph.join(barrier.knowledge[kind], known, pass.now);
  }
  if ((instruction.mode & kOnlyArrives) != 0) {
    barrier.has_absent_warps = true;
  } else {
    warp.barrier = static_cast<int>(number);
    std::copy_n(meeting.at, kWarpSize, warp.arrivals);
  }
  release_if_complete(block, static_cast<int>(number));
}

}  // namespace

void leave_barriers(Warp& warp) {
  --warp.block.live_warps;
  for (int number = 0; number < kBarriers && warp.block.live_warps != 0; ++number) {
    release_if_complete(warp.block, number);
  }
}

void add_barriers(OperationTable& table) {
  table["machine.barrier"].collective = arrive;
}

}  // namespace ptx
