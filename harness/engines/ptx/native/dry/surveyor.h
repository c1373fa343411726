// A survey runs the instructions behind a kernel's global addresses and branches, one warp at a
// time, and counts the rest. It writes no global memory.
#pragma once

#include "../machine.h"
#include "survey_plan.h"

namespace ptx {

// Why a value cannot be trusted. The graver doubt is the larger, and names an instruction.
using Doubt = u32;
constexpr Doubt kUnknown = 1;
constexpr Doubt kProductOfUnknown = 1u << 30;
constexpr Doubt kWrapped = 2u << 30;

inline u32 instruction_of(Doubt doubt) {
  return doubt % kProductOfUnknown;
}

// PTX does not say whether a sum or a product is signed. So each has its true value beside its
// bits, and counts as wrapped only once an instruction that knows the sign reads another value.
struct WordFacts {
  Lanes doubted = 0;
  Lanes tracked = 0;
  Lanes hashed = 0;  // These have no true value, and nor has anything that is made of them.
  Doubt doubts[kWarpSize];
  s64 true_values[kWarpSize];
  u32 culprits[kWarpSize];  // Where the true value first left the range of int32.

  Doubt doubt(int lane) const {
    return has_lane(doubted, lane) ? doubts[lane] : 0;
  }
  void set_doubt(int lane, Doubt value) {
    doubts[lane] = value;
    doubted = value != 0 ? doubted | lane_bit(lane) : doubted & ~lane_bit(lane);
  }
};

inline bool fits_int32(s64 value) {
  return value == static_cast<s32>(value);
}

// A loop as one warp has seen it at the start of some trip.
struct TripState {
  std::vector<s64> values;  // For each lane: the carried registers, and then the comparisons.
  u64 local_changes = 0;
};

struct LoopState {
  Lanes lanes = 0;
  u64 trips = 0;
  u64 next_look = 0;
  u64 window = 1;  // In trips.
  u32 failures = 0;
  u32 leaps = 0;
  s64 stride = 0;   // The most windows of one leap, once the trips are known to differ.
  double owed = 0;  // The skipped windows that are to be counted like the next one.
  bool has_known_exit = true;
  std::vector<TripState> seen = {};
  std::vector<Executions> executions = {};  // At the last look.
};

class Surveyor {
 public:
  Surveyor(Launch& launch, const SurveyPlan& plan);

  // Throws a Fault or an Overflow. With `probes`, the first warp's accesses are logged.
  void survey_block(u32 place, double weight, bool probes);
  void describe(SurveyOutcome& outcome);

 private:
  // walk.cpp
  void walk();
  u32 run_basic_block(u32 pc, Lanes lanes);
  void branch(const Instruction& instruction, Lanes lanes);
  Lanes guarded_lanes(const Instruction& instruction, Lanes lanes) const;
  Lanes guess(const Instruction& instruction, Lanes unsure);
  void send(u32 from, u32 to, Lanes lanes);
  void add_block_to_totals(double weight);

  // wraps.cpp
  void compute(const Instruction& instruction, Lanes lanes, Lanes unsure);
  void perform(const Instruction& instruction, Lanes lanes);
  Doubt doubt_of(const Instruction& instruction, int place, int lane) const;
  Doubt doubt_of_unknown(const Instruction& instruction) const;
  Doubt doubt_of_result(const Instruction& instruction, int lane);
  Doubt read_with_sign(const Instruction& instruction, int place, int lane, bool is_signed);
  bool true_value(u32 word, int lane, s64& value) const;
  bool true_result(const Instruction& instruction, int lane, s64& value, u32& culprit) const;
  Lanes pass_on_true_values(const Instruction& instruction, const Word& before, Lanes lanes,
                            s64* values, u32* culprits) const;
  Lanes hashed_sources(const Instruction& instruction) const;
  void set_doubts(const Instruction& instruction, int lane, Doubt doubt);
  void require_no_wrap(Doubt doubt, const Instruction& user, int lane, Use use, u32 region);

  // traffic.cpp
  void access(const Instruction& instruction, Lanes lanes, Lanes unsure);
  void access_local(const Instruction& instruction, int lane, u64 address, bool is_known);
  void load_data(const Instruction& instruction, int lane, u32 region, u64 address);
  void set_loaded(const Instruction& instruction, int lane, const u8* bytes);
  void count_access(const Instruction& instruction, u32 region, u64 address, u32 bytes,
                    Doubt doubt);

  // leaps.cpp
  bool is_inside(u32 pc, u32 loop) const;
  void note_comparison(const Instruction& instruction, Lanes lanes);
  void start_trip(u32 loop, Lanes lanes);
  TripState state_of(const LoopPlan& loop, Lanes lanes) const;
  s64 windows_to_skip(const LoopPlan& loop, LoopState& state);
  void leap(const LoopPlan& loop, const LoopState& state, s64 windows);
  void repeat_last_window(const LoopPlan& loop, const LoopState& state, double times);

  struct Tally {
    RegionTraffic total = {};
    double block_bytes = 0;  // Of the trips that really ran.
  };

  Launch& launch_;
  SurveyPlan plan_;
  Block block_;
  std::vector<WordFacts> facts_;
  std::vector<s64> gaps_;  // By comparison and lane: its left side less its right.
  std::vector<LoopState> loops_;
  std::vector<std::vector<s16>> locals_;   // By array: each lane's bytes, or -1 if unknown.
  std::unordered_map<u32, s64> examples_;  // By culprit.

  Warp* warp_ = nullptr;
  std::map<u32, Lanes> ready_;  // By the start of a basic block.
  u64 warp_work_ = 0;
  u64 local_changes_ = 0;
  bool is_probing_ = false;
  bool has_guessed_ = false;  // The real warp may never get here.
  bool checks_bounds_ = true;

  std::vector<Executions> block_executions_;
  std::vector<Executions> executions_;
  std::vector<u8> events_;
  std::map<u64, Tally> tallies_;  // By instruction and region.
  std::vector<RegionTraffic> traffic_;
  std::vector<TouchedRun> touched_;
  double block_bytes_ = 0;
  u64 block_work_ = 0;
  u64 work_ = 0;
  double int32_share_ = 0;
  bool is_estimated_ = false;
};

}  // namespace ptx
