// Skips most trips of a long loop.
//
// A loop is looked at after each window of some trips. If its registers and comparisons have twice
// moved by the same steps, it leaps to just before the first comparison would come out otherwise.
#include <algorithm>
#include <cstdlib>
#include <limits>

#include "surveyor.h"

namespace ptx {
namespace {

constexpr u64 kTripsBeforeLooking = 2;
constexpr u64 kTripsOfARoughLoop = 512;  // A search through a table of tensors takes fewer.
constexpr u64 kWorkOfAProbe = 1 << 15;   // Until then it skips nothing, to see what is read again.
// A longer window holds whole cycles of a counter, such as that of a pipeline's stages.
constexpr u64 kWindows[] = {1, 12, 60};
constexpr u32 kFailuresForEachWindow = 3;
constexpr u32 kExactLeaps = 8;  // Later ones pass over the comparisons that are not binding.
constexpr s64 kSampledLeaps = 8;
constexpr s64 kSpareWindows = 2;
constexpr s64 kNever = std::numeric_limits<s64>::max();
constexpr s64 kNotKnown = std::numeric_limits<s64>::min();

u64 window_of(const LoopState& state) {
  return kWindows[std::min<size_t>(state.failures / kFailuresForEachWindow,
                                   std::size(kWindows) - 1)];
}

// How far an entry moved in the window that ended at this look.
s64 step_of(const LoopState& state, size_t look, size_t entry, bool is_wide) {
  const s64 step = state.seen[look].values[entry] - state.seen[look - 1].values[entry];
  return is_wide ? step : static_cast<s32>(step);
}

}  // namespace

bool Surveyor::is_inside(u32 pc, u32 loop) const {
  u32 around = plan_.steps[pc].loop;
  while (around != 0 && around != loop) {
    around = plan_.loops[around - 1].parent;
  }
  return around != 0;
}

// True values count, so that a loop whose counter wraps is followed to where it should have ended.
void Surveyor::note_comparison(const Instruction& instruction, Lanes lanes) {
  const StepPlan& step = plan_.steps[instruction.index];
  const auto side = [&](int place, int lane) -> s64 {
    const u32 word = instruction.source(place);
    const Word* bits = warp_->words + word;
    if (has_lane(instruction.wide, instruction.result_count + place)) {
      return get<s64>(bits, lane);
    }
    if (has_lane(facts_[word].tracked, lane) && facts_[word].true_values[lane] >= 0) {
      return facts_[word].true_values[lane];
    }
    return (step.flags & kComparesSigned) != 0 ? s64{get<s32>(bits, lane)} : get<u32>(bits, lane);
  };
  for (int lane : LanesOf(lanes)) {
    const bool is_known =
        doubt_of(instruction, 0, lane) == 0 && doubt_of(instruction, 1, lane) == 0;
    gaps_[step.comparison * kWarpSize + lane] = is_known ? side(0, lane) - side(1, lane) : 0;
  }
}

TripState Surveyor::state_of(const LoopPlan& loop, Lanes lanes) const {
  TripState trip{std::vector<s64>((loop.carried_count + loop.comparison_count) * kWarpSize),
                 local_changes_};
  s64* values = trip.values.data();
  for (u32 at = 0; at < loop.carried_count; ++at, values += kWarpSize) {
    const CarriedRegister& carried = plan_.carried[loop.first_carried + at];
    const Word* word = warp_->words + carried.word;
    for (int lane : LanesOf(carried.is_float != 0 ? 0 : lanes)) {
      values[lane] = carried.is_wide != 0 ? get<s64>(word, lane) : get<s32>(word, lane);
      if (const Doubt doubt = facts_[carried.word].doubt(lane); doubt != 0 && doubt < kWrapped) {
        values[lane] = kNotKnown;
      }
    }
  }
  for (u32 at = 0; at < loop.comparison_count; ++at, values += kWarpSize) {
    const u32 comparison = plan_.comparisons[loop.first_comparison + at].comparison;
    for (int lane : LanesOf(lanes)) {
      values[lane] = gaps_[comparison * kWarpSize + lane];
    }
  }
  return trip;
}

// Returns 0 if none can be skipped.
s64 Surveyor::windows_to_skip(const LoopPlan& loop, LoopState& state) {
  if (state.seen[0].local_changes != local_changes_) {
    return 0;
  }
  size_t entry = 0;
  for (u32 at = 0; at < loop.carried_count; ++at) {
    const CarriedRegister& carried = plan_.carried[loop.first_carried + at];
    for (int lane = 0; lane < kWarpSize; ++lane, ++entry) {
      const s64 step = step_of(state, 2, entry, carried.is_wide != 0);
      if (step != step_of(state, 1, entry, carried.is_wide != 0) ||
          (step != 0 && carried.is_linear == 0)) {
        return 0;
      }
    }
  }
  s64 to_any = kNever;
  s64 to_binding = kNever;
  bool trips_differ = false;
  for (u32 at = 0; at < loop.comparison_count; ++at) {
    const bool is_binding = plan_.comparisons[loop.first_comparison + at].is_binding != 0;
    for (int lane = 0; lane < kWarpSize; ++lane, ++entry) {
      const s64 gap = state.seen[2].values[entry];
      const s64 step = step_of(state, 2, entry, true);
      if (step != step_of(state, 1, entry, true) || gap == kNotKnown) {
        if (is_binding) {
          return 0;
        }
        trips_differ = true;
      } else if (step != 0 && (gap == 0 || (gap < 0) != (step < 0))) {
        const s64 windows = std::abs(gap / step);
        to_any = std::min(to_any, windows);
        to_binding = is_binding ? std::min(to_binding, windows) : to_binding;
      }
    }
  }
  if (to_binding == kNever) {
    return 0;
  }
  if (state.leaps < kExactLeaps && !trips_differ) {
    return std::max<s64>(to_any - kSpareWindows, 0);
  }
  is_estimated_ = true;
  state.stride = std::max(state.stride, to_binding / kSampledLeaps + 1);
  return std::clamp<s64>(to_binding - kSpareWindows, 0, state.stride);
}

void Surveyor::leap(const LoopPlan& loop, const LoopState& state, s64 windows) {
  for (u32 at = 0; at < loop.carried_count; ++at) {
    const CarriedRegister& carried = plan_.carried[loop.first_carried + at];
    Word* word = warp_->words + carried.word;
    WordFacts& facts = facts_[carried.word];
    for (int lane : LanesOf(state.lanes)) {
      if (carried.is_float != 0) {
        facts.set_doubt(lane, std::max(facts.doubt(lane), kUnknown));
        continue;
      }
      const s64 distance = windows * step_of(state, 2, at * kWarpSize + lane, carried.is_wide != 0);
      if (carried.is_wide != 0) {
        put<s64>(word, lane, get<s64>(word, lane) + distance);
      } else {
        word->lanes[lane] += static_cast<u32>(distance);
      }
      if (has_lane(facts.tracked, lane)) {
        if (fits_int32(facts.true_values[lane])) {
          facts.culprits[lane] = carried.writer;
        }
        facts.true_values[lane] += distance;
      }
    }
  }
  checks_bounds_ = checks_bounds_ && loop.is_rough == 0;
  is_estimated_ = is_estimated_ || loop.is_rough != 0;
}

void Surveyor::repeat_last_window(const LoopPlan& loop, const LoopState& state, double times) {
  for (u32 pc = loop.first; pc <= loop.last; ++pc) {
    Executions& now = block_executions_[pc];
    const Executions& before = state.executions[pc - loop.first];
    if (is_inside(pc, static_cast<u32>(&loop - plan_.loops) + 1)) {
      now.threads += times * (now.threads - before.threads);
      now.warps += times * (now.warps - before.warps);
      now.bytes += times * (now.bytes - before.bytes);
    }
  }
}

// Half of the skipped windows count like the one before them, and half like the one after. That is
// exact for work that grows linearly from trip to trip.
void Surveyor::start_trip(u32 number, Lanes lanes) {
  const LoopPlan& loop = plan_.loops[number - 1];
  LoopState& state = loops_[number];
  if (state.lanes != lanes) {
    state = {.lanes = lanes,
             .next_look = loop.is_rough != 0 ? kTripsOfARoughLoop : kTripsBeforeLooking,
             .has_known_exit = state.has_known_exit};
  }
  if (state.trips++ < state.next_look || (is_probing_ && warp_work_ < kWorkOfAProbe)) {
    return;
  }
  if (const double owed = std::exchange(state.owed, 0); owed != 0) {
    repeat_last_window(loop, state, owed);
  }
  state.seen.push_back(state_of(loop, lanes));
  if (state.seen.size() == 3) {
    if (const s64 windows = windows_to_skip(loop, state); windows != 0) {
      state.owed = static_cast<double>(windows) / 2;
      repeat_last_window(loop, state, state.owed);
      leap(loop, state, windows);
      ++state.leaps;
    }
    state.failures += state.owed < kSpareWindows ? 1 : 0;
    state.seen.clear();
  }
  if (state.seen.size() == 1) {
    state.window = window_of(state);
  }
  state.next_look = state.trips + state.window - 1;
  state.executions.assign(block_executions_.begin() + loop.first,
                          block_executions_.begin() + loop.last + 1);
}

}  // namespace ptx
