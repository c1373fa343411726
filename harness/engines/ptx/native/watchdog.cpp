// A launch hangs if its whole state repeats. It is also taken to hang if it has gone round its
// loops very often, and none of the comparisons that its branches make is closing in on its end.
#include <algorithm>
#include <cmath>

#include "machine.h"

namespace ptx {
namespace {

constexpr u64 kQuietRoundsBeforeHashing = 4;
// These count the backward branches of all warps. A search may also visit each byte of memory.
constexpr u64 kWindowTrips = 1 << 20;
constexpr u64 kLeastTrips = 1 << 22;
constexpr int kMostIdleWindows = 3;
// A loop that has more trips to go has a garbage or wrapped bound, and would take many minutes.
constexpr double kMostTrips = 1 << 28;

u64 hash_of_state(const Pass& pass) {
  u64 hash = 0;
  for (const auto& block : pass.resident) {
    for (const Warp& warp : block->warps) {
      hash = scramble(hash + warp.live) + warp.barrier;
      for (int lane : LanesOf(warp.live)) {
        hash = scramble(hash + warp.pcs[lane]);
      }
      for (size_t word = 0; warp.live != 0 && word < warp.own_words.size(); ++word) {
        u64 sum = 0;
        for (int lane = 0; lane < kWarpSize; ++lane) {
          sum += u64{warp.words[word].lanes[lane]} * (0x9e37'79b1u * (2 * lane + 1));
        }
        hash = scramble(hash + sum);
      }
    }
  }
  return hash;
}

double gap_of(const Warp& warp, const Comparison& comparison) {
  const Word* left = warp.words + comparison.left;
  const Word* right = warp.words + comparison.right;
  double gap = 0;
  for (int lane : LanesOf(warp.live)) {
    const s64 wide = get<s64>(left, lane) - get<s64>(right, lane);
    const s64 narrow = s64{get<s32>(left, lane)} - get<s32>(right, lane);
    gap += std::abs(static_cast<double>(comparison.is_wide != 0 ? wide : narrow));
  }
  return gap;
}

// Blames the warp that has looped most.
[[noreturn]] void throw_hang(const Launch& launch, Problem problem) {
  const Pass& pass = launch.pass;
  const Warp* busiest = nullptr;
  for (const auto& block : pass.resident) {
    for (const Warp& warp : block->warps) {
      if (warp.live != 0 && (busiest == nullptr || warp.trips > busiest->trips)) {
        busiest = &warp;
      }
    }
  }
  const Lanes running = busiest->live & ~busiest->waiting;
  const int lane = first_lane(running != 0 ? running : busiest->live);
  Fault fault = fault_of(problem, *busiest, launch.instructions[busiest->last_loop], lane);
  fault.offset = static_cast<s64>(busiest->trips);
  if (problem == kEndlessRepeat && busiest->has_polled) {
    fault.problem = kEndlessWait;
  }
  // A card would have started more blocks than there is memory for here.
  if (pass.started < launch.block_count && pass.resident.size() == launch.most_in_memory &&
      launch.most_in_memory < launch.most_resident) {
    fault.problem = kTooLarge;
  }
  throw fault;
}

}  // namespace

void Watchdog::after_round(Launch& launch) {
  if (rounds_++ == 0) {
    first_trips_ = launch.pass.trips;
    measured_at_ = launch.pass.trips;
  }
  check_repetition(launch);
  if (launch.pass.trips - measured_at_ >= kWindowTrips) {
    check_approach(launch);
  }
}

void Watchdog::check_repetition(Launch& launch) {
  if (std::exchange(changes_, launch.pass.changes) != launch.pass.changes) {
    quiet_rounds_ = 0;
  }
  if (++quiet_rounds_ < kQuietRoundsBeforeHashing) {
    return;
  }
  const u64 state = hash_of_state(launch.pass);
  if (quiet_rounds_ > kQuietRoundsBeforeHashing && state == checkpoint_) {
    throw_hang(launch, kEndlessRepeat);
  }
  if (std::has_single_bit(quiet_rounds_)) {
    checkpoint_ = state;
  }
}

void Watchdog::check_approach(Launch& launch) {
  const Pass& pass = launch.pass;
  std::vector<double> gaps;
  bool is_closing_in = false;
  for (const auto& block : pass.resident) {
    for (const Warp& warp : block->warps) {
      // The first entry of a warp is its count of trips.
      const bool was_measured = gaps.size() < gaps_.size();
      const double trips =
          static_cast<double>(warp.trips) - (was_measured ? gaps_[gaps.size()] : 0);
      gaps.push_back(static_cast<double>(warp.trips));
      for (u64 at = 0; at < launch.comparison_count; ++at) {
        const double gap = gap_of(warp, launch.comparisons[at]);
        const double gained = was_measured ? gaps_[gaps.size()] - gap : 0;
        is_closing_in |= gained > 0 && gap / gained * trips < kMostTrips;
        gaps.push_back(gap);
      }
    }
  }
  gaps_ = std::move(gaps);
  measured_at_ = pass.trips;
  idle_windows_ = is_closing_in ? 0 : idle_windows_ + 1;
  u64 least = kLeastTrips;
  for (const auto& area : launch.memory.storages) {
    least += area->size;
  }
  if (idle_windows_ > kMostIdleWindows && pass.trips - first_trips_ > least) {
    throw_hang(launch, kNoCloser);
  }
}

}  // namespace ptx
