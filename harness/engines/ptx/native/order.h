// Which accesses happen before which.
//
// A launch has one clock, which ticks at each access. Three things order accesses: the time of a
// block's last full barrier, the times at which lanes of a warp met, and a graph of all that
// threads have passed on through fences, atomics and partial barriers.
#pragma once

#include <unordered_map>
#include <vector>

#include "program.h"

namespace ptx {

struct Warp;

// One execution of a load, a store or an atomic by some lanes of a warp.
struct Event {
  u64 time;
  u32 block;
  u32 instruction;
  u16 warp;
  u16 mode;
};

// A node of the graph, which stands for its own fact and those of its ancestors. 0 is no knowledge.
using Knowledge = u32;

constexpr u32 kEveryWarp = ~u32{0};
// A copy that an mbarrier tracks belongs to no thread, and has this added to its warp's number.
constexpr u32 kCopyEngine = 32;

// The accesses of these lanes, up to this time, have happened.
struct Fact {
  u64 time = 0;
  u32 block = 0;
  u32 warp = 0;
  Lanes lanes = 0;
};

class OrderGraph {
 public:
  Knowledge add(Knowledge known, const Fact& fact, u64 now);
  Knowledge join(Knowledge first, Knowledge second, u64 now);
  bool covers(Knowledge known, const Event& event, int lane);
  void clear();

  size_t size() const {
    return nodes_.size();
  }

  u64 steps = 0;  // How many nodes the searches have visited.

 private:
  struct Node {
    Fact fact;
    u64 made_at = 0;
    Knowledge parents[2] = {};
    u64 last_search = 0;
  };

  void enqueue(Knowledge node);

  std::vector<Node> nodes_ = {Node{}};
  // The search goes from the newest node to the oldest, no further than it must, and is resumed by
  // the next question about the same root.
  Knowledge root_ = 0;
  u64 search_ = 0;
  std::vector<Knowledge> frontier_;
  std::unordered_multimap<u32, Fact> found_;  // By block.
};

// The times at which groups of lanes met, oldest first.
class LaneMeetings {
 public:
  struct Entry {
    u64 time;
    Lanes lanes;
  };

  void add(Lanes lanes, Lanes live, u64 now);
  // The lanes whose accesses at `time` are ordered before the next one of `lane`.
  Lanes known_to(int lane, u64 time) const;

  std::vector<Entry> entries;
};

enum KnowledgeKind {
  kAcquired,
  kFencedForBlock,   // What an atomic of the thread would release to its own block.
  kFencedForDevice,  // What it would release to any block.
  kKnowledgeKinds,
};

struct WarpOrder {
  LaneMeetings synced;  // These are __syncwarp and barriers.
  // These include shuffles and votes, which order no writes, but come after the reads before them.
  LaneMeetings converged;
  Knowledge knowledge[kKnowledgeKinds][kWarpSize] = {};
  Lanes just_fenced = 0;  // These lanes have not stored to global memory since a fence.
};

// Whether an earlier access happens before the next one of this lane.
bool is_ordered(Warp& warp, int lane, const Event& earlier, int earlier_lane);

// All that these lanes have done, and all that they know to have happened.
Knowledge past_of(Warp& warp, Lanes lanes);

Knowledge joined_knowledge(Warp& warp, KnowledgeKind kind, Lanes lanes);
void learn(Warp& warp, KnowledgeKind kind, Lanes lanes, Knowledge news);

void synchronise_lanes(Warp& warp, Lanes lanes);
void fence(Warp& warp, Lanes lanes, bool is_for_block);

// `location` is a generic address. A store replaces what was released there, and an update adds.
void release(Warp& warp, int lane, u64 location, bool is_update);
void release_to_block(Warp& warp, u64 location, Knowledge news);
void acquire(Warp& warp, int lane, u64 location);

}  // namespace ptx
