// What Python hands to a launch, and what it gets back. `records.py` has the same definitions.
#pragma once

#include "registers.h"

namespace ptx {

// The bits of `Instruction::flags`.
enum InstructionFlag : u32 {
  kGuarded = 1,
  kNegated = 2,    // The instruction runs where its guard is false.
  kWholeWarp = 4,  // All 32 lanes must run it together.
  kOnlySetsResults = 8,
  kStartsStatement = 16,  // A statement of the PTX may take several instructions.
};

// The `mode` of an instruction that accesses memory. Its two lowest bits are the logarithm of the
// size of an element, and an atomic's operation and type start at `kOperationShift`.
enum AccessMode : u32 {
  kInWindow = 1 << 2,  // The address has 32 bits, and is in shared or local memory.
  kSigned = 1 << 3,
  kReads = 1 << 4,
  kWrites = 1 << 5,
  kVolatile = 1 << 6,
  kAtomic = 1 << 7,
  kObserves = 1 << 8,  // It acquires, and the thread may be waiting for its value to change.
  kReleases = 1 << 9,
  kBlockScope = 1 << 10,
  // A plain access that is meant to meet atomics: the first guess of a compare-and-swap, or a
  // thread's first store after a fence.
  kFlag = 1 << 11,
  // A store whose threads share an address only if they hold copies of one value.
  kReplicated = 1 << 12,
};
constexpr int kOperationShift = 16;

inline u32 element_bytes(u32 mode) {
  return 1u << (mode & 3);
}

// Array n of shared or local memory starts at the address (n + 1) << kArrayShift. The gaps are so
// wide that an address near an array can only have come from that array.
constexpr int kArrayShift = 22;
// This is the high word of such an address once it is generic. No allocation lies there.
constexpr u32 kWindow = 0x7e00'0000;

struct ArrayLayout {
  u32 size;
  u32 is_shared;
};

struct Constant {
  u32 word;
  u32 bits;
  double shadows[2];
};

// Two registers that a branch compares.
struct Comparison {
  u32 left;
  u32 right;
  u32 is_wide;
};

// One allocation of global memory, and the part of it that the kernel may touch.
struct StorageLayout {
  u64 address;
  u8* data;
  u64 size;
  u64 low;
  u64 high;
  const u8* allowed;    // If not null, a byte between `low` and `high` is allowed unless 0 here.
  u64 holds_raw_bytes;  // Its elements are single bytes, or have no known type.
  u64 unwritten_size;   // An element of this size may hold the UNWRITTEN pattern. 0 means none.
  double* shadows;
  u64 shadow_step;
};

// Asks Python for the tensor at an address, which it adds to the launch. It returns 1 + the region,
// where region 0 is no tensor, or 0 if it raised an exception.
using Resolve = u64 (*)(u64 address, u64 is_accessed);

struct Setup {
  const Instruction* instructions;
  u64 instruction_count;
  u64 prologue_start;  // The instructions from here on run once for each warp that is allocated.
  u64 word_count;
  const Constant* constants;
  u64 constant_count;
  const ArrayLayout* arrays;
  u64 array_count;
  const Comparison* comparisons;
  u64 comparison_count;
  u64 grid[3];
  u64 block[3];
  u64 block_count;
  const u32* block_order;  // The places of the blocks to run. Null means all of them, in order.
  u64 shuffle;             // If not 0, a seed for the order of warps and of lanes in an atomic.
  u64 most_resident;
  u64 multiprocessors;
  u64 dynamic_shared_bytes;
  u64 parameters_address;
  const u32* parameter_regions;  // For each 8 bytes, the region of a pointer argument, or 0.
  u64 grid_workspace;            // The address of a cooperative launch's barrier.
  u64 checks_races;
  u64 sums_as_the_card;
  u64 waived;  // A bit for each Problem after which the launch goes on.
  u64 logs_reads;
  u64 logs_writes;
  ExactRun* exact;
  Resolve resolve;
  u8* reached;  // The launch sets a byte for each instruction that it runs.
};

enum Problem : u32 {
  kNoProblem,
  kOutOfBounds,
  kMisaligned,
  kUnwrittenMemory,
  kUnsetRegister,
  kAbsentLane,
  kZeroDivisor,
  kRace,
  kCopyInFlight,
  kFailedAssertion,
  kTrap,
  kDivergentBarrier,
  kSkippedBarrier,
  kDeadlock,
  kEndlessRepeat,
  kEndlessWait,
  kNoCloser,
  kBadOperand,
  kNotSupported,
  kTooLarge,
  kPythonRaised,
};

// What a marked value has reached.
enum Use : u32 { kNoUse, kUsedAsAddress, kUsedAsBranch, kUsedAsResult };

// One thread at one instruction.
struct Actor {
  u32 instruction = 0;
  u32 block = 0;
  u32 thread = 0;
};

struct Fault {
  Problem problem = kNoProblem;
  Actor actor = {};
  Actor other = {};  // The other side of a race or of a deadlock.
  Use use = kNoUse;
  u32 used_at = 0;
  u32 in_array = 0;  // Whether `area` is an array. If not, it is a region of global memory.
  u32 area = 0;
  s64 offset = 0;  // In bytes from the start of the array, or of the region's storage.
};

// Consecutive bytes that one execution of an instruction touched.
struct TouchedRun {
  u64 offset;
  u32 length;
  u32 storage;
  u32 instruction;
  u32 block;
  u32 mode;
};

constexpr int kMostPrintedBytes = 256;  // A card's printf takes 32 arguments.

struct Print {
  u64 format;
  u8 arguments[kMostPrintedBytes];
};

struct Outcome {
  Fault fault;
  const Fault* waived;
  u64 waived_count;
  const TouchedRun* touched;
  u64 touched_count;
  const Print* prints;
  u64 print_count;
  u64 has_race_gap;
  u64 thread_instructions;  // Of the last pass alone.
};

}  // namespace ptx
