// The state of a running launch: its resident blocks, and their warps.
#pragma once

#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "areas.h"
#include "lanes.h"

namespace ptx {

struct Block;
struct Launch;

constexpr int kBarriers = 16;
constexpr int kNoBarrier = -1;

// A cp.async that its threads have not yet waited for.
struct PendingCopy {
  const Instruction* instruction;
  Area* area;
  Lanes lanes;
  u32 bytes;
  u32 offsets[kWarpSize];
  u32 groups[kWarpSize];
  // The mbarriers that track it, each with the lanes whose copies it tracks.
  std::unordered_map<u64, Lanes> mbarriers = {};
};

struct Warp : Registers {
  Warp(Block& block, u32 index);
  void start();

  Block& block;
  Launch& launch;
  u32 index;

  u32 pcs[kWarpSize] = {};  // This is out of date for the lanes that are running.
  Lanes present = 0;        // The last warp of a block may have fewer than 32 threads.
  Lanes live = 0;
  Lanes waiting = 0;    // At a shuffle or the like, for other lanes.
  Lanes lingering = 0;  // At an activemask, until no other lane can come.
  Lanes yielded = 0;    // In a loop that polls, until the warp's next turn.
  int barrier = kNoBarrier;
  const Instruction* arrivals[kWarpSize] = {};  // Where each lane waits at that barrier.

  u64 trips = 0;  // Backward branches.
  u32 last_loop = 0;
  bool has_polled = false;
  bool polls_in_vain = false;
  u64 last_polls[4] = {};

  std::vector<Word> own_words;
  std::vector<WordShadows> own_shadows;
  std::vector<Lanes> marked;     // By word.
  std::vector<Lanes> explained;  // The other marked lanes have never been set.
  std::unique_ptr<Word[]> marks;

  WarpOrder order;
  std::vector<PendingCopy> copies;
  u32 committed_groups[kWarpSize] = {};
};

struct Barrier {
  u32 arrived = 0;                // Warps.
  u32 expected = 0;               // 0 means every warp that has not exited.
  bool has_absent_warps = false;  // Some have arrived and gone on.
  u32 threads = 0;                // This and the next two are for a reduction.
  u32 holding = 0;
  Mark mark = 0;
  Knowledge knowledge[kKnowledgeKinds] = {};
};

struct Block {
  explicit Block(Launch& launch);
  void start(u32 place);

  // The array that an address of shared or local memory belongs to, if there is one.
  Array* array_near(u64 address) {
    const u32 nearest = (static_cast<u32>(address) + (1 << (kArrayShift - 1))) >> kArrayShift;
    return nearest - 1 < arrays.size() ? &arrays[nearest - 1] : nullptr;
  }

  Launch& launch;
  u32 place = 0;  // In the grid, with x running fastest.
  std::vector<Warp> warps;
  std::vector<u32> warp_order;
  u32 live_warps = 0;
  std::vector<Array> arrays;
  Barrier barriers[kBarriers];
  u64 barrier_time = 0;  // Of the last barrier that all warps waited at.
  Fault mispairing;      // The first two warps that met at different calls of __syncthreads.
  bool has_knowledge = false;
  bool polls_global_memory = false;
  AccessLog log;
  std::unordered_map<u64, Knowledge> released;  // To this block alone, by location.
  std::vector<Fault> causes;
  std::unordered_map<u64, u32> first_causes;  // By instruction and problem.
};

// Lanes that run a shuffle, a vote or a barrier together. They may be at different instructions.
struct Meeting {
  Lanes lanes;
  const Instruction* at[kWarpSize];
};

using Effect = void (*)(Warp&, const Instruction&, Lanes);
using Collective = void (*)(Warp&, const Meeting&);

enum class Control { kNone, kBranch, kExit, kActiveMask };

// Exactly one of these is set. The last source of a collective is its mask of members.
struct Operation {
  Handlers compute = {nullptr};
  Effect effect = nullptr;
  Collective collective = nullptr;
  Control control = Control::kNone;
};

using OperationTable = std::map<std::string, Operation>;

void add_moves(OperationTable& table);
void add_transfers(OperationTable& table);
void add_atomics(OperationTable& table);
void add_copies(OperationTable& table);
void add_collectives(OperationTable& table);
void add_barriers(OperationTable& table);
void add_services(OperationTable& table);

// Tells a launch that never ends from one that is merely long.
class Watchdog {
 public:
  // Call this after each resident block has had a turn, if none has started or ended.
  void after_round(Launch& launch);

 private:
  void check_repetition(Launch& launch);
  void check_approach(Launch& launch);

  u64 changes_ = 0;
  u64 quiet_rounds_ = 0;
  u64 checkpoint_ = 0;
  u64 rounds_ = 0;
  u64 first_trips_ = 0;
  u64 measured_at_ = 0;
  int idle_windows_ = 0;
  std::vector<double> gaps_;
};

// All that is thrown away when a launch is undone and run again.
struct Pass {
  u64 now = 0;
  u64 work = 0;  // Instructions, counted once for a warp.
  u64 statements = 0;
  u64 thread_instructions = 0;  // Statements, counted for each thread.
  u64 trips = 0;
  u64 changes = 0;  // Stores that changed memory, and readings of a clock.
  u64 started = 0;
  u64 cause_count = 0;
  u64 history_bytes = 0;
  u64 list_steps = 0;
  bool has_race_gap = false;
  std::vector<std::unique_ptr<Block>> resident;
  std::vector<std::unique_ptr<Block>> spare;
  size_t next_turn = 0;
  bool blocks_changed = false;
  AccessLog log;
  OrderGraph graph;
  std::unordered_map<u64, Knowledge> released;
  Watchdog watchdog;
  // The first use of unwritten memory. The pass goes on a little, to see whether a write comes too
  // late, since a race is then the better explanation.
  Fault suspected;
  u64 suspected_at = 0;
  std::vector<Fault> waived;
  std::vector<TouchedRun> touched;
  std::vector<Print> prints;
};

struct Launch : Setup {
  Launch(const Setup& setup, const Operation* operations);

  // Runs for some tens of milliseconds, and returns whether the launch has ended. Throws a Fault.
  bool advance();
  // Throws the fault, or keeps it if its problem is waived.
  void report(const Fault& fault);

  const Operation* operations;
  u32 threads;         // In a block.
  u64 most_in_memory;  // How many resident blocks the machine has room for.
  std::vector<Lanes> marked_at_start;
  GlobalMemory memory;
  Hindsight hindsight;
  Pass pass;
};

inline Actor actor_of(const Warp& warp, const Instruction& instruction, int lane) {
  return {instruction.index, warp.block.place, warp.index * kWarpSize + lane};
}

inline Fault fault_of(Problem problem, const Warp& warp, const Instruction& instruction, int lane) {
  return {.problem = problem, .actor = actor_of(warp, instruction, lane)};
}

// Runs the warp until it ends, waits or has had its share of time.
void run_warp(Warp& warp);

void clear_shadows(Warp& warp, const Instruction& instruction, Lanes lanes);

// Releases the barriers that waited only for this warp, whose last thread has exited.
void leave_barriers(Warp& warp);

// A number that differs in about half of its bits for any two arguments.
inline u64 scramble(u64 value) {
  value = (value ^ value >> 31) * 0x9e37'79b9'7f4a'7c15;
  value = (value ^ value >> 29) * 0xd1b5'4a32'd192'ed03;
  return value ^ value >> 32;
}

}  // namespace ptx
