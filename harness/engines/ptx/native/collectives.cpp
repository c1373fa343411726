// Shuffles, votes, matches and reductions across the lanes of a warp.
#include <algorithm>

#include "machine.h"

namespace ptx {
namespace {

// One word of each lane that has come, with its marks. Lanes may name different registers.
struct Gathered {
  Gathered(const Warp& warp, const Meeting& meeting, int place, u32 half = 0) {
    for (int lane : LanesOf(meeting.lanes)) {
      const u32 word = meeting.at[lane]->source(place) + half;
      values[lane] = warp.words[word].lanes[lane];
      if (has_lane(warp.marked[word], lane)) {
        marks[lane] = mark_of(warp, *meeting.at[lane], word, lane);
        marked |= lane_bit(lane);
      }
    }
  }

  // The mark for a result that depends on all of these lanes.
  Mark mark_among(Lanes lanes) const {
    return (marked & lanes) != 0 ? on_bytes(marks[first_lane(marked & lanes)], kMarkedBytes) : 0;
  }

  u32 values[kWarpSize] = {};
  Mark marks[kWarpSize] = {};
  Lanes marked = 0;
};

void set_result(Warp& warp, const Meeting& meeting, int lane, int place, u32 value, Mark mark) {
  const u32 word = meeting.at[lane]->result(place);
  warp.words[word].lanes[lane] = value;
  warp.marked[word] &= ~lane_bit(lane);
  if (mark != 0) {
    set_mark(warp, word, lane, mark);
  }
  if (warp.shadows != nullptr) {
    warp.shadows[word].halves[0][lane] = kNoShadow;
    warp.shadows[word].halves[1][lane] = kNoShadow;
  }
}

// The mode of the meeting's instructions. Its lanes have converged, which orders their reads.
u32 converge(Warp& warp, const Meeting& meeting) {
  warp.order.converged.add(meeting.lanes, warp.live, warp.launch.pass.now);
  return meeting.at[first_lane(meeting.lanes)]->mode;
}

enum ShuffleMode { kUp, kDown, kButterfly, kIndexed };

// The lane to read, or -1 if it is outside the segment.
int shuffled_lane(u32 mode, int lane, u32 operand, u32 control) {
  const int distance = operand % kWarpSize;
  const int segment = (control >> 8) % kWarpSize;
  const int limit = (lane & segment) | (control % kWarpSize & ~segment);
  if (mode == kUp) {
    return lane - distance >= limit ? lane - distance : -1;
  }
  int source = (lane & segment) | (distance & ~segment);
  if (mode != kIndexed) {
    source = mode == kDown ? lane + distance : lane ^ distance;
  }
  return source <= limit ? source : -1;
}

void shuffle(Warp& warp, const Meeting& meeting) {
  const u32 mode = converge(warp, meeting);
  const Gathered data(warp, meeting, 0);
  const Gathered operands(warp, meeting, 1);
  const Gathered controls(warp, meeting, 2);
  WordShadows shadows;
  for (int lane : LanesOf(warp.shadows != nullptr ? meeting.lanes : 0)) {
    const WordShadows& own = warp.shadows[meeting.at[lane]->source(0)];
    shadows.halves[0][lane] = own.halves[0][lane];
    shadows.halves[1][lane] = own.halves[1][lane];
  }
  for (int lane : LanesOf(meeting.lanes)) {
    const Instruction& instruction = *meeting.at[lane];
    const int wanted = shuffled_lane(mode, lane, operands.values[lane], controls.values[lane]);
    const int source = wanted < 0 ? lane : wanted;
    const Mark steering = operands.marks[lane] != 0 ? operands.marks[lane] : controls.marks[lane];
    const Mark unsure = steering != 0 ? on_bytes(steering, kMarkedBytes) : 0;
    Mark mark = unsure != 0 ? unsure : data.marks[source];
    const bool has_come = has_lane(meeting.lanes, source);
    if (!has_come) {
      Fault cause = fault_of(kAbsentLane, warp, instruction, lane);
      cause.other.thread = warp.index * kWarpSize + source;
      mark = explain(warp, cause);
    }
    set_result(warp, meeting, lane, 0, data.values[source], mark);
    if (warp.shadows != nullptr && has_come) {
      warp.shadows[instruction.result()].halves[0][lane] = shadows.halves[0][source];
      warp.shadows[instruction.result()].halves[1][lane] = shadows.halves[1][source];
    }
    if (instruction.result_count == 2) {
      set_result(warp, meeting, lane, 1, wanted >= 0, unsure);
    }
  }
}

enum VoteMode { kAll, kAny, kUniform, kBallot };

void vote(Warp& warp, const Meeting& meeting) {
  const u32 mode = converge(warp, meeting);
  const Gathered votes(warp, meeting, 0);
  const Lanes ayes = lanes_where([&](int lane) { return votes.values[lane]; });
  const Lanes noes = meeting.lanes & ~ayes;
  const bool has_sure_aye = (ayes & ~votes.marked) != 0;
  const bool has_sure_no = (noes & ~votes.marked) != 0;
  const u32 outcomes[] = {noes == 0, ayes != 0, noes == 0 || ayes == 0, ayes};
  const bool is_sure[] = {has_sure_no, has_sure_aye, has_sure_aye && has_sure_no, false};
  Mark mark = is_sure[mode] ? 0 : votes.mark_among(kAllLanes);
  if (mode == kBallot) {
    u32 bytes = 0;
    for (int lane : LanesOf(votes.marked)) {
      bytes |= 1 << lane / 8;
    }
    mark = on_bytes(mark, bytes);
  }
  for (int lane : LanesOf(meeting.lanes)) {
    set_result(warp, meeting, lane, 0, outcomes[mode], mark);
  }
}

enum MatchMode { kMatchesAll = 1, kMatchesWide = 2 };

void match(Warp& warp, const Meeting& meeting) {
  const u32 mode = converge(warp, meeting);
  const Gathered low(warp, meeting, 0);
  const Gathered high(warp, meeting, 0, (mode & kMatchesWide) != 0 ? 1 : 0);
  const Mark mark = low.marked != 0 ? low.mark_among(kAllLanes) : high.mark_among(kAllLanes);
  for (int lane : LanesOf(meeting.lanes)) {
    Lanes peers = meeting.lanes & lanes_where([&](int other) {
                    return (low.values[other] == low.values[lane]) &
                           (high.values[other] == high.values[lane]);
                  });
    if ((mode & kMatchesAll) != 0 && peers != meeting.lanes) {
      peers = 0;
    }
    set_result(warp, meeting, lane, 0, peers, mark);
    if (meeting.at[lane]->result_count == 2) {
      set_result(warp, meeting, lane, 1, peers != 0, mark);
    }
  }
}

enum Reduction { kSum, kLeast, kMost, kLeastSigned, kMostSigned, kAllBits, kAnyBits, kOddBits };

u32 combine(u32 reduction, u32 left, u32 right) {
  switch (reduction) {
    case kSum:
      return left + right;
    case kLeast:
      return std::min(left, right);
    case kMost:
      return std::max(left, right);
    case kLeastSigned:
      return std::min<s32>(left, right);
    case kMostSigned:
      return std::max<s32>(left, right);
    case kAllBits:
      return left & right;
    case kAnyBits:
      return left | right;
    default:
      return left ^ right;
  }
}

void reduce(Warp& warp, const Meeting& meeting) {
  const u32 reduction = converge(warp, meeting);
  const Gathered data(warp, meeting, 0);
  u32 total = data.values[first_lane(meeting.lanes)];
  for (int lane : LanesOf(meeting.lanes & (meeting.lanes - 1))) {
    total = combine(reduction, total, data.values[lane]);
  }
  for (int lane : LanesOf(meeting.lanes)) {
    set_result(warp, meeting, lane, 0, total, data.mark_among(kAllLanes));
  }
}

void synchronise(Warp& warp, const Meeting& meeting) {
  synchronise_lanes(warp, meeting.lanes);
}

}  // namespace

void add_collectives(OperationTable& table) {
  table["machine.shuffle"].collective = shuffle;
  table["machine.vote"].collective = vote;
  table["machine.match"].collective = match;
  table["machine.reduce"].collective = reduce;
  table["machine.synchronise_warp"].collective = synchronise;
}

}  // namespace ptx
