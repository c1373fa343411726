// A survey's way through a kernel. Warps never wait for each other, and data's branches are
// guessed.
#include <algorithm>

#include "surveyor.h"

namespace ptx {
namespace {

// These count the instructions that are really run. A warp that needs more is given up.
constexpr u64 kMostWarpWork = 1 << 19;
constexpr u64 kMostWork = 1 << 23;
constexpr u64 kMostWarpWorkThereafter = 1 << 15;
constexpr Lanes kEveryOtherLane = 0x5555'5555;

}  // namespace

Surveyor::Surveyor(Launch& launch, const SurveyPlan& plan)
    : launch_(launch),
      plan_(plan),
      block_(launch),
      facts_(launch.word_count + 1),
      gaps_((plan.comparison_count + 1) * kWarpSize),
      loops_(plan.loop_count + 1),
      locals_(launch.array_count),
      block_executions_(launch.instruction_count),
      executions_(launch.instruction_count),
      events_(launch.instruction_count) {
  for (Warp& warp : block_.warps) {
    std::fill(warp.marked.begin(), warp.marked.end(), 0);
  }
}

void Surveyor::survey_block(u32 place, double weight, bool probes) {
  block_.place = place;
  block_work_ = 0;
  std::fill(block_executions_.begin(), block_executions_.end(), Executions{});
  for (Warp& warp : block_.warps) {
    warp_ = &warp;
    is_probing_ = probes && warp.index == 0;
    walk();
    block_work_ += warp_work_;
    work_ += warp_work_;
  }
  add_block_to_totals(weight);
}

void Surveyor::walk() {
  for (WordFacts& word : facts_) {
    word.doubted = 0;
    word.tracked = 0;
    word.hashed = 0;
  }
  for (std::vector<s16>& bytes : locals_) {
    bytes.clear();
  }
  warp_->live = warp_->present;
  warp_work_ = 0;
  has_guessed_ = false;
  checks_bounds_ = true;
  ready_.clear();
  send(static_cast<u32>(launch_.prologue_start - 1), 0, warp_->live);
  const u64 most_work = work_ < kMostWork ? kMostWarpWork : kMostWarpWorkThereafter;
  while (!ready_.empty()) {
    const auto [pc, lanes] = *ready_.begin();
    ready_.erase(ready_.begin());
    if (warp_work_ > most_work) {
      events_[pc] |= kWasGivenUp;
      return;
    }
    if (const u32 loop = plan_.steps[pc].starts_loop; loop != 0) {
      start_trip(loop, lanes);
    }
    branch(launch_.instructions[run_basic_block(pc, lanes)], lanes);
  }
}

// Returns the block's last instruction, which has not been run if it is a branch or an exit.
u32 Surveyor::run_basic_block(u32 pc, const Lanes lanes) {
  const double threads = std::popcount(lanes);
  for (;; ++pc) {
    const Instruction& instruction = launch_.instructions[pc];
    const StepPlan& step = plan_.steps[pc];
    block_executions_[pc].threads += threads;
    block_executions_[pc].warps += 1;
    if (step.role != Role::kOnlyCounted) {
      ++warp_work_;
      const bool is_guarded = (instruction.flags & kGuarded) != 0;
      const Lanes unsure = is_guarded ? facts_[instruction.guard].doubted & lanes : 0;
      const Lanes running = guarded_lanes(instruction, lanes) | unsure;
      if (running != 0 && step.role == Role::kAccess) {
        access(instruction, running, unsure);
      } else if (running != 0) {
        compute(instruction, running, unsure);
      }
    }
    if ((step.flags & kEndsRun) != 0) {
      ++warp_work_;
      return pc;
    }
  }
}

Lanes Surveyor::guarded_lanes(const Instruction& instruction, Lanes lanes) const {
  if ((instruction.flags & kGuarded) == 0) {
    return lanes;
  }
  const Lanes holding = nonzero_lanes(warp_->words[instruction.guard]);
  return lanes & ((instruction.flags & kNegated) != 0 ? ~holding : holding);
}

void Surveyor::branch(const Instruction& instruction, Lanes lanes) {
  const u32 pc = instruction.index;
  const Operation& operation = launch_.operations[instruction.handler];
  const bool stops = (plan_.steps[pc].flags & kStops) != 0;
  if (!stops && operation.control != Control::kBranch && operation.control != Control::kExit) {
    return send(pc, pc + 1, lanes);
  }
  Lanes jumping = guarded_lanes(instruction, lanes);
  if ((instruction.flags & kGuarded) != 0) {
    const Lanes unsure = facts_[instruction.guard].doubted & lanes;
    if (unsure != 0) {
      jumping = (jumping & ~unsure) | guess(instruction, unsure);
    } else {
      loops_[plan_.steps[pc].leaves_loop].has_known_exit = true;
      events_[pc] |= (jumping != 0 ? kHasJumped : 0) | (jumping != lanes ? kHasFallenThrough : 0);
    }
  }
  if (stops && jumping != 0 && instruction.mode == kNotSupported) {
    throw fault_of(kNotSupported, *warp_, instruction, first_lane(jumping));
  }
  send(pc, pc + 1, lanes & ~jumping);
  if (operation.control == Control::kBranch) {
    send(pc, static_cast<u32>(instruction.immediate), jumping);
  } else {
    warp_->live &= ~jumping;
  }
}

// Returns those of the unsure lanes that take the branch.
Lanes Surveyor::guess(const Instruction& instruction, Lanes unsure) {
  const StepPlan& step = plan_.steps[instruction.index];
  for (int lane : LanesOf(unsure)) {
    require_no_wrap(facts_[instruction.guard].doubt(lane), instruction, lane, kUsedAsBranch, 0);
  }
  is_estimated_ = true;
  if ((step.flags & kSteersAccess) != 0) {
    events_[instruction.index] |= kWasGuessed;
    has_guessed_ = true;
    checks_bounds_ = false;
  }
  bool jumps = (step.flags & kGuessJumps) != 0;
  if (step.leaves_loop != 0) {
    // A loop goes on for as long as it has another way out, which no data decides.
    if (std::exchange(loops_[step.leaves_loop].has_known_exit, false)) {
      jumps = !jumps;
    } else if ((step.flags & kSteersAccess) != 0) {
      events_[instruction.index] |= kLeftUnfinished;
    }
  } else if ((step.flags & kGuessSplits) != 0) {
    return unsure & (block_.place % 2 == 0 ? kEveryOtherLane : ~kEveryOtherLane);
  }
  return jumps ? unsure : 0;
}

void Surveyor::send(u32 from, u32 to, Lanes lanes) {
  if (lanes == 0 || to >= launch_.prologue_start) {
    return;
  }
  if (const u32 loop = plan_.steps[to].starts_loop; loop != 0 && !is_inside(from, loop)) {
    loops_[loop].lanes = 0;
    loops_[loop].has_known_exit = true;
  }
  ready_[to] |= lanes;
}

// An instruction's bytes, which count its skipped trips, are shared out as those that ran were.
void Surveyor::add_block_to_totals(double weight) {
  block_bytes_ = 0;
  for (size_t pc = 0; pc < executions_.size(); ++pc) {
    executions_[pc].threads += weight * block_executions_[pc].threads;
    executions_[pc].warps += weight * block_executions_[pc].warps;
    block_bytes_ += block_executions_[pc].bytes;
  }
  std::unordered_map<u32, double> really_run;
  for (const auto& [key, tally] : tallies_) {
    really_run[tally.total.instruction] += tally.block_bytes;
  }
  for (auto& [key, tally] : tallies_) {
    const u32 pc = tally.total.instruction;
    if (const double bytes = std::exchange(tally.block_bytes, 0); bytes != 0) {
      tally.total.bytes += weight * block_executions_[pc].bytes * (bytes / really_run[pc]);
    }
  }
}

void Surveyor::describe(SurveyOutcome& outcome) {
  traffic_.clear();
  for (const auto& [key, tally] : tallies_) {
    traffic_.push_back(tally.total);
  }
  outcome.executions = executions_.data();
  outcome.events = events_.data();
  outcome.traffic = traffic_.data();
  outcome.traffic_count = traffic_.size();
  outcome.touched = touched_.data();
  outcome.touched_count = touched_.size();
  outcome.block_bytes = block_bytes_;
  outcome.block_work = block_work_;
  outcome.int32_share = int32_share_;
  outcome.is_estimated = is_estimated_;
}

}  // namespace ptx
