// What Python tells a survey about a kernel, and what it gets back. `dry/records.py` agrees.
#pragma once

#include "../program.h"

namespace ptx {

// What a survey does with an instruction, and how that treats an integer which may have wrapped.
enum class Role : u32 {
  kOnlyCounted,  // No global address and no branch depends on it.
  kUnknowable,   // A survey cannot know its results.
  kAccess,
  kPlain,
  kModular,       // It works on bits, as a hash does, so a wrap was meant.
  kScrambling,    // Likewise, and what is made of its result may wrap too.
  kUnsignedPart,  // It is a part of an unsigned division. The dividend's wrap was meant too.
  kReadsSigned,
  kReadsUnsigned,
  kCopy,
  kSum,
  kDifference,
  kProduct,  // A third source is added.
  kLeftShift,
  kUnion,  // An `or`, which compilers use for a sum with no carries.
  kAligning,
  kSelection,
  kBoth,  // This and the next combine predicates.
  kEither,
  kDivisorTest,
};

enum StepFlag : u32 {
  kEndsRun = 1,       // The next instruction starts a basic block.
  kGuessJumps = 2,    // If data decides the branch, it is taken.
  kGuessSplits = 4,   // Half of the lanes take it, since both ways access memory.
  kSteersAccess = 8,  // The way taken decides some access.
  kComparesSigned = 16,
  kKeepsValues = 32,    // An address or a branch may depend on what it loads or stores.
  kStops = 64,          // It is a trap, or stands for an instruction that the engine cannot run.
  kLoadsProduct = 128,  // It may load a 32-bit product that the survey has not followed.
};

// Loops and comparisons are numbered from 1, and 0 means none.
struct StepPlan {
  Role role;
  u32 flags;
  u32 loop;  // The innermost one.
  u32 starts_loop;
  u32 leaves_loop;  // It is a branch, and its guess is the way out.
  u32 comparison;
};

// A register whose value passes from one trip of a loop to the next.
struct CarriedRegister {
  u32 word;
  u32 is_wide;
  u32 is_linear;  // If not, trips are skipped only while its value repeats.
  u32 is_float;   // A leap makes it unknown.
  u32 writer;
};

struct LoopComparison {
  u32 comparison;
  u32 is_binding;  // It decides when the loop ends, or what the next trip starts from.
};

struct LoopPlan {
  u32 parent;
  u32 first;  // Its instructions lie between these two.
  u32 last;
  u32 is_rough;  // A binding comparison may not go on as it starts.
  u32 first_carried;
  u32 carried_count;
  u32 first_comparison;
  u32 comparison_count;
};

struct SurveyPlan {
  const StepPlan* steps;
  const LoopPlan* loops;
  const CarriedRegister* carried;
  const LoopComparison* comparisons;
  const u8* stale_regions;  // For each of the first regions, whether its data may be out of date.
  u64 loop_count;
  u64 comparison_count;
  u64 region_count;
  u64 parameters_region;
  u64 largest_bytes;  // Of any tensor.
  u64 has_huge_tensor;
};

// The bits that a survey sets for an instruction.
enum StepEvent : u8 {
  kWasGuessed = 1,
  kLeftUnfinished = 2,  // A loop was left with no knowledge of its end.
  kHasJumped = 4,
  kHasFallenThrough = 8,
  kWasGivenUp = 16,  // A warp had taken too long when it got here.
};

struct Executions {
  double threads;
  double warps;
  double bytes;  // Of global memory.
};

// What one instruction has done to one region.
struct RegionTraffic {
  u32 instruction;
  u32 region;
  double bytes;
  u64 high;             // Just past the last byte, in the region's storage.
  u32 follows_data;     // Some of its addresses are unknown.
  u32 product_of_data;  // 1 + an instruction that multiplied such an address in 32 bits.
};

// A wrapped integer that has reached an address or a branch.
struct Overflow {
  u32 is_found;
  u32 culprit;
  Actor user;
  Use use;
  u32 region;
  s64 example;
};

struct SurveyOutcome {
  Fault fault;
  Overflow overflow;
  const Executions* executions;  // For each instruction, over the blocks with their weights.
  const u8* events;
  const RegionTraffic* traffic;
  u64 traffic_count;
  const TouchedRun* touched;  // By the warp that was probed. `storage` holds the region.
  u64 touched_count;
  double block_bytes;  // This and the next are of the last block alone.
  u64 block_work;
  double int32_share;
  u64 is_estimated;
};

}  // namespace ptx
