#include "races.h"

#include "access_lists.h"

namespace ptx {
namespace {

// A launch that passes one of these limits is left with a gap in its race checks.
constexpr size_t kMostEvents = size_t{1} << 24;
constexpr size_t kMostLinks = size_t{1} << 26;
constexpr u64 kMostHistoryBytes = u64{2} << 30;
constexpr u64 kMostOrderNodes = 1 << 23;
constexpr u64 kFreeSearchSteps = 1 << 26;
constexpr u64 kSearchStepsPerInstruction = 256;
constexpr size_t kMostRacyReads = size_t{1} << 22;
constexpr int kRestartsBeforeRecordingAll = 4;

// A bit for each of `count` bytes, from the byte `first`.
u32 byte_bits(u64 first, u32 count) {
  return static_cast<u32>(((u64{1} << count) - 1) << first);
}

}  // namespace

bool is_past_race_limits(const Pass& pass, const AccessLog& log) {
  const u64 steps = pass.list_steps + pass.graph.steps;
  return log.events.size() >= kMostEvents || log.links.size() >= kMostLinks ||
         pass.history_bytes > kMostHistoryBytes || pass.graph.size() > kMostOrderNodes ||
         steps > kFreeSearchSteps + kSearchStepsPerInstruction * pass.work;
}

RaceCheck::RaceCheck(Warp& warp, Area& area, const Event& event, u32 bytes)
    : warp_(warp),
      area_(area),
      log_(area.space == Space::kShared ? warp.block.log : warp.launch.pass.log),
      event_(event),
      bytes_(bytes),
      horizon_(area.space == Space::kShared ? warp.block.barrier_time : 0) {
  Launch& launch = warp.launch;
  launch.pass.has_race_gap |= is_past_race_limits(launch.pass, log_);
  is_on_ = launch.checks_races != 0 && area.space != Space::kLocal && !launch.pass.has_race_gap;
  AreaHistory& history = area.history;
  if (is_on_ && (event.mode & kWrites) != 0) {
    history.written_at = event.time;
    if (history.unrecorded_read_at > horizon_) {
      launch.hindsight.missed_reads = true;
      history.records_reads = true;
      if (area.space == Space::kShared) {
        launch.hindsight.recorded_arrays[area.index] = true;
      }
    }
  }
}

// Whether the two accesses are of kinds that are meant to meet.
bool RaceCheck::is_tolerated(const Event& earlier) const {
  constexpr u32 kSignals = kAtomic | kVolatile | kFlag;
  const u32 either = earlier.mode | event_.mode;
  const bool is_same_block = earlier.block == event_.block;
  if ((event_.mode & kReplicated) != 0 && earlier.instruction == event_.instruction) {
    return is_same_block;
  }
  if ((earlier.mode & kSignals) == 0 || (event_.mode & kSignals) == 0) {
    return false;
  }
  if ((either & kAtomic) != 0) {
    return is_same_block || (either & kBlockScope) == 0;
  }
  return (earlier.mode & event_.mode & kVolatile) != 0 && is_same_block &&
         earlier.warp == event_.warp;
}

inline bool RaceCheck::races(int lane, AccessList earlier) {
  const Event& event = log_.events[earlier >> kEventShift];
  if (event.block == event_.block && event.warp == event_.warp && lane_of(earlier) == lane) {
    return false;
  }
  return !is_tolerated(event) && !is_ordered(warp_, lane, event, lane_of(earlier));
}

Actor RaceCheck::actor_of(AccessList access) const {
  const Event& event = log_.events[access >> kEventShift];
  return {event.instruction, event.block, event.warp % kCopyEngine * kWarpSize + lane_of(access)};
}

// The list has all who stored the cell's present value, and a reader needs to come after only one.
inline AccessList RaceCheck::unseen_write(int lane, AccessList writes) {
  AccessList unseen = 0;
  walk(writes, [&](AccessList write) {
    if (!races(lane, write)) {
      unseen = 0;
      return false;
    }
    if ((write & kUnchanging) == 0) {
      unseen = write;
    }
    return unseen == 0;
  });
  return unseen;
}

inline AccessList RaceCheck::racing_write(int lane, AccessList writes) {
  AccessList racing = 0;
  walk(writes, [&](AccessList write) {
    racing = races(lane, write) ? write : 0;
    return racing == 0;
  });
  return racing;
}

// A store to a lock or a flag comes before whatever a thread does after it has seen that store.
AccessList RaceCheck::unless_observed(int lane, AccessList write, u64 cell) {
  const Event& written = log_.events[write >> kEventShift];
  if ((written.mode & (kVolatile | kFlag)) == 0 || page_->cells[kAtomics].empty()) {
    return write;
  }
  walk(*cells(*page_, kAtomics, cell), [&](AccessList atomic) {
    const Event& event = log_.events[atomic >> kEventShift];
    if (event.time < written.time) {
      return false;
    }
    if ((event.mode & kObserves) != 0 && is_ordered(warp_, lane, event, lane_of(atomic))) {
      write = 0;
    }
    return write != 0;
  });
  return write;
}

// A thread that has seen the result of an atomic has seen all earlier ones on that cell.
AccessList RaceCheck::racing_atomic(int lane, AccessList atomics, u64 cell, bool changes) {
  AccessList racing = 0;
  walk(atomics, [&](AccessList atomic) {
    const Event& event = log_.events[atomic >> kEventShift];
    if (!races(lane, atomic)) {
      return (event.mode & kObserves) == 0;
    }
    if ((event.mode & kWrites) != 0) {
      racing = atomic;
    } else if (changes) {
      blame_read(lane, atomic, cell);
    }
    return racing == 0;
  });
  return racing;
}

void RaceCheck::blame_read(int lane, AccessList read, u64 cell) {
  Hindsight& hindsight = warp_.launch.hindsight;
  if (hindsight.marks_racy_reads) {
    return;
  }
  if (hindsight.racy_reads.size() == kMostRacyReads) {
    warp_.launch.pass.has_race_gap = true;
    return;
  }
  const u64 time = log_.events[read >> kEventShift].time;
  Conflict& conflict = hindsight.racy_reads[time * kWarpSize + lane_of(read)];
  // The size of the read is not known here, so these bits count from a multiple of 32 bytes.
  conflict.bytes |= byte_bits(cell % 32, 1u << page_->cell_shift);
  conflict.other = {event_.instruction, event_.block, warp_.index * kWarpSize + lane};
}

inline void RaceCheck::blame_reads(int lane, AccessList reads, u64 cell) {
  walk(reads, [&](AccessList read) {
    if (races(lane, read)) {
      blame_read(lane, read, cell);
    }
    return true;
  });
}

inline Conflict RaceCheck::check_read(int lane, u64 offset) {
  Conflict conflict;
  Page& page = page_at(offset);
  const u32 size = 1u << page.cell_shift;
  for (u32 at = 0; at < bytes_; at += size) {
    const u64 cell = offset + at;
    AccessList racing = 0;
    if (!page.cells[kPlainWrites].empty()) {
      racing = unseen_write(lane, *cells(page, kPlainWrites, cell));
      racing = racing != 0 ? unless_observed(lane, racing, cell) : 0;
    }
    if (racing == 0 && !page.cells[kAtomics].empty()) {
      racing = racing_atomic(lane, *cells(page, kAtomics, cell), cell, false);
    }
    if (racing != 0) {
      conflict = {conflict.bytes | byte_bits(at, size), actor_of(racing)};
    }
  }
  return conflict;
}

Lanes RaceCheck::add_hindsight(Lanes lanes, const u64* offsets, Conflict* conflicts, Lanes racy) {
  const auto& racy_reads = warp_.launch.hindsight.racy_reads;
  for (int lane : LanesOf(lanes)) {
    if (const auto found = racy_reads.find(event_.time * kWarpSize + lane);
        found != racy_reads.end()) {
      const u32 earlier = has_lane(racy, lane) ? conflicts[lane].bytes : 0;
      conflicts[lane] = {earlier | found->second.bytes >> offsets[lane] % 32, found->second.other};
      racy |= lane_bit(lane);
    }
  }
  return racy;
}

Lanes RaceCheck::read(Lanes lanes, const u64* offsets, Conflict* conflicts) {
  if (!is_on_) {
    return 0;
  }
  const Hindsight& hindsight = warp_.launch.hindsight;
  AreaHistory& history = area_.history;
  Lanes racy = 0;
  if ((event_.mode & kAtomic) != 0) {
    for (int lane : LanesOf(lanes)) {
      conflicts[lane] = atomic(lane, offsets[lane], 0);
      racy |= conflicts[lane].bytes != 0 ? lane_bit(lane) : 0;
    }
    return hindsight.marks_racy_reads ? add_hindsight(lanes, offsets, conflicts, racy) : racy;
  }
  for (int lane : LanesOf(history.written_at > horizon_ ? lanes : 0)) {
    conflicts[lane] = check_read(lane, offsets[lane]);
    racy |= conflicts[lane].bytes != 0 ? lane_bit(lane) : 0;
  }
  if (!history.records_reads && hindsight.restarts < kRestartsBeforeRecordingAll) {
    history.unrecorded_read_at = event_.time;
    return racy;
  }
  for (int lane : LanesOf(lanes)) {
    Page& page = page_at(offsets[lane]);
    AccessList* reads = cells(page, kPlainReads, offsets[lane]);
    for (u32 cell = 0; cell < bytes_ >> page.cell_shift; ++cell) {
      push(reads[cell], access_of(lane));
    }
  }
  return hindsight.marks_racy_reads ? add_hindsight(lanes, offsets, conflicts, racy) : racy;
}

Conflict RaceCheck::write(int lane, u64 offset, u32 changed) {
  if ((event_.mode & kAtomic) != 0) {
    return atomic(lane, offset, changed);
  }
  Conflict conflict;
  if (!is_on_) {
    return conflict;
  }
  Page& page = page_at(offset);
  const u32 size = 1u << page.cell_shift;
  for (u32 at = 0; at < bytes_; at += size) {
    const u64 cell = offset + at;
    const bool changes = (changed & byte_bits(at, size)) != 0;
    AccessList& writes = *cells(page, kPlainWrites, cell);
    AccessList racing = changes ? racing_write(lane, writes) : 0;
    racing = racing != 0 ? unless_observed(lane, racing, cell) : 0;
    if (!page.cells[kAtomics].empty()) {
      AccessList& atomics = *cells(page, kAtomics, cell);
      racing = racing != 0 ? racing : racing_atomic(lane, atomics, cell, changes);
      if (changes && racing == 0) {
        release_links(atomics);
      }
    }
    if (changes && !page.cells[kPlainReads].empty()) {
      AccessList& reads = *cells(page, kPlainReads, cell);
      blame_reads(lane, reads, cell);
      release_links(reads);
    }
    if (racing != 0) {
      conflict = {conflict.bytes | byte_bits(at, size), actor_of(racing)};
    } else if (changes) {
      release_links(writes);
    }
    push(writes, access_of(lane) | (changes ? 0 : kUnchanging));
  }
  return conflict;
}

Conflict RaceCheck::atomic(int lane, u64 offset, u32 changed) {
  Conflict conflict;
  if (!is_on_) {
    return conflict;
  }
  const bool writes = (event_.mode & kWrites) != 0;
  Page& page = page_at(offset);
  const u32 size = 1u << page.cell_shift;
  for (u32 at = 0; at < bytes_; at += size) {
    const u64 cell = offset + at;
    AccessList racing = 0;
    if (!page.cells[kPlainWrites].empty()) {
      const AccessList earlier = *cells(page, kPlainWrites, cell);
      racing = changed != 0 ? racing_write(lane, earlier) : unseen_write(lane, earlier);
    }
    if (changed != 0 && !page.cells[kPlainReads].empty()) {
      blame_reads(lane, *cells(page, kPlainReads, cell), cell);
    }
    AccessList& atomics = *cells(page, kAtomics, cell);
    if (atomics != 0) {
      // Atomics race with each other only if one has the scope of a block, which the newest shows.
      AccessList& newest =
          (atomics & kIsLink) != 0 ? log_.links[atomics & ~kIsLink].access : atomics;
      const Event& event = log_.events[newest >> kEventShift];
      if (((event.mode | event_.mode) & kWrites) != 0 && races(lane, newest)) {
        racing = newest;
      }
      const bool is_repeat = event.block == event_.block && event.warp == event_.warp &&
                             lane_of(newest) == lane && event.mode == event_.mode;
      if (is_repeat && !writes) {
        newest = access_of(lane);
      } else {
        push(atomics, access_of(lane));
      }
    } else {
      atomics = access_of(lane);
    }
    if (racing != 0) {
      conflict = {conflict.bytes | byte_bits(at, size), actor_of(racing)};
    }
  }
  return conflict;
}

void RaceCheck::finish_copy(int lane, u64 offset, bool is_first) {
  if (!is_on_) {
    return;
  }
  Page& page = page_at(offset);
  AccessList* writes = cells(page, kPlainWrites, offset);
  for (u32 cell = 0; cell < bytes_ >> page.cell_shift; ++cell) {
    if (is_first) {
      release_links(writes[cell]);
    }
    push(writes[cell], access_of(lane) | (is_first ? 0 : kUnchanging));
  }
}

}  // namespace ptx
