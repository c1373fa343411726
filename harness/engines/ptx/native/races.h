// Finds two accesses to the same bytes, one of them a write, with nothing to order them.
//
// Each cell of memory has lists of the accesses that a later one could race with. A racy read is
// only marked, since its value may be discarded. Two things can be known only in hindsight, and
// for them the launch is undone and run again, which gives the same schedule:
// - Reads are not recorded until an area turns out to be both read and written between barriers.
// - A read may race with a write that comes later in the schedule. The next pass marks it.
#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "order.h"

namespace ptx {

struct Area;
struct Pass;

constexpr int kPageShift = 12;
constexpr u64 kPageBytes = u64{1} << kPageShift;

// A list of accesses: 0 if it is empty, one access, or the number of a link. See `access_lists.h`.
using AccessList = u32;

enum ListKind { kPlainWrites, kPlainReads, kAtomics, kListKinds };

struct Page {
  int cell_shift = 5;  // A cell is as large as the smallest access to the page.
  u64 used_at = 0;
  std::vector<AccessList> cells[kListKinds];
  std::vector<u8> original;  // The bytes of global memory before the launch wrote any.
};

struct AreaHistory {
  std::vector<std::unique_ptr<Page>> pages;
  u64 written_at = 0;
  u64 unrecorded_read_at = 0;
  bool records_reads = false;
};

// What the lists refer to. A block has one for its shared memory, which a full barrier empties.
struct AccessLog {
  struct Link {
    AccessList access;
    AccessList rest;
  };

  void clear() {
    events.resize(1);
    links.resize(1);
    free_links = 0;
  }

  u64 bytes() const {
    return events.capacity() * sizeof(Event) + links.capacity() * sizeof(Link);
  }

  std::vector<Event> events = {Event{}};
  std::vector<Link> links = {Link{}};
  u32 free_links = 0;
};

struct Conflict {
  u32 bytes = 0;  // A bit for each byte of the access that is in a race.
  Actor other = {};
};

// What one pass of a launch has found out for the next.
struct Hindsight {
  // By time * 32 + lane, the reads that race with a later write.
  std::unordered_map<u64, Conflict> racy_reads;
  std::vector<bool> recorded_arrays;
  bool marks_racy_reads = false;
  bool missed_reads = false;
  int restarts = 0;
};

// Checks and records the lanes of one event in one area.
class RaceCheck {
 public:
  RaceCheck(Warp& warp, Area& area, const Event& event, u32 bytes);

  // Returns the lanes that race, and fills their conflicts.
  Lanes read(Lanes lanes, const u64* offsets, Conflict* conflicts);
  // Call these before memory changes. `changed` has a bit for each byte that gets a new value.
  Conflict write(int lane, u64 offset, u32 changed);
  Conflict atomic(int lane, u64 offset, u32 changed);
  // Records the end of a cp.async, whose start was checked as a write.
  void finish_copy(int lane, u64 offset, bool is_first);

 private:
  Page& page_at(u64 offset);
  void prepare(Page& page, u64 offset);
  AccessList* cells(Page& page, ListKind kind, u64 offset);
  AccessList access_of(int lane);
  void push(AccessList& list, AccessList access);
  void release_links(AccessList& list);
  template <class Visit>
  void walk(AccessList list, Visit visit);
  bool races(int lane, AccessList earlier);
  bool is_tolerated(const Event& earlier) const;
  Actor actor_of(AccessList access) const;
  AccessList unseen_write(int lane, AccessList writes);
  AccessList racing_write(int lane, AccessList writes);
  AccessList unless_observed(int lane, AccessList write, u64 cell);
  AccessList racing_atomic(int lane, AccessList atomics, u64 cell, bool changes);
  void blame_reads(int lane, AccessList reads, u64 cell);
  void blame_read(int lane, AccessList read, u64 cell);
  Conflict check_read(int lane, u64 offset);
  Lanes add_hindsight(Lanes lanes, const u64* offsets, Conflict* conflicts, Lanes racy);

  Warp& warp_;
  Area& area_;
  AccessLog& log_;
  Event event_;
  u32 bytes_;
  u64 horizon_;  // No access up to this time can race with a later one.
  bool is_on_;
  u32 event_number_ = 0;
  Page* page_ = nullptr;
  u64 page_number_ = ~u64{0};
};

// Whether the race check has taken all the memory or time that it may.
bool is_past_race_limits(const Pass& pass, const AccessLog& log);

// Gives global memory back the bytes that it had before the launch, and forgets its accesses.
void undo_writes(Area& area);

}  // namespace ptx
