#include "order.h"

#include <algorithm>

#include "machine.h"

namespace ptx {
namespace {

constexpr size_t kMostMeetings = 256;

bool holds_for(const Fact& fact, const Event& event, int lane) {
  const bool is_same_thread = fact.warp == event.warp && has_lane(fact.lanes, lane);
  return event.time <= fact.time && (fact.warp == kEveryWarp || is_same_thread);
}

bool keeps_order(const Warp& warp) {
  return warp.launch.checks_races != 0 && !warp.launch.pass.has_race_gap;
}

void publish(Pass& pass, std::unordered_map<u64, Knowledge>& released, u64 location, Knowledge news,
             bool is_update) {
  if (news != 0) {
    Knowledge& known = released[location];
    known = is_update ? pass.graph.join(known, news, pass.now) : news;
    pass.history_bytes += sizeof(u64);
  } else if (!is_update && !released.empty()) {
    released.erase(location);
  }
}

}  // namespace

Knowledge OrderGraph::add(Knowledge known, const Fact& fact, u64 now) {
  nodes_.push_back({fact, now, {known, 0}});
  return static_cast<Knowledge>(nodes_.size() - 1);
}

Knowledge OrderGraph::join(Knowledge first, Knowledge second, u64 now) {
  const auto [older, newer] = std::minmax(first, second);
  const Knowledge* parents = nodes_[newer].parents;
  if (older == 0 || older == newer || parents[0] == older || parents[1] == older) {
    return newer;
  }
  const Knowledge* last_parents = nodes_.back().parents;
  if (last_parents[0] != older || last_parents[1] != newer) {
    nodes_.push_back({Fact{}, now, {older, newer}});
  }
  return static_cast<Knowledge>(nodes_.size() - 1);
}

void OrderGraph::clear() {
  nodes_.resize(1);
  root_ = 0;
}

void OrderGraph::enqueue(Knowledge node) {
  if (node != 0 && nodes_[node].last_search != search_) {
    nodes_[node].last_search = search_;
    frontier_.push_back(node);
    std::push_heap(frontier_.begin(), frontier_.end());
  }
}

bool OrderGraph::covers(Knowledge known, const Event& event, int lane) {
  if (known != root_) {
    root_ = known;
    ++search_;
    frontier_.clear();
    found_ = decltype(found_)();
    enqueue(known);
  }
  for (auto [at, end] = found_.equal_range(event.block); at != end; ++at) {
    if (holds_for(at->second, event, lane)) {
      return true;
    }
  }
  while (!frontier_.empty() && nodes_[frontier_.front()].made_at >= event.time) {
    std::pop_heap(frontier_.begin(), frontier_.end());
    const Node& node = nodes_[frontier_.back()];
    frontier_.pop_back();
    enqueue(node.parents[0]);
    enqueue(node.parents[1]);
    ++steps;
    if (node.fact.lanes != 0) {
      found_.emplace(node.fact.block, node.fact);
      if (node.fact.block == event.block && holds_for(node.fact, event, lane)) {
        return true;
      }
    }
  }
  return false;
}

void LaneMeetings::add(Lanes lanes, Lanes live, u64 now) {
  if ((live & ~lanes) == 0) {
    entries.clear();
    lanes = kAllLanes;  // The lanes that have exited count as having come.
  } else if (!entries.empty() && entries.back().lanes == lanes) {
    entries.pop_back();
  } else if (entries.size() == kMostMeetings) {
    entries[1].lanes |= entries[0].lanes;
    entries.erase(entries.begin());
  }
  entries.push_back({now, lanes});
}

Lanes LaneMeetings::known_to(int lane, u64 time) const {
  Lanes known = lane_bit(lane);
  for (auto entry = entries.rbegin(); entry != entries.rend() && entry->time >= time; ++entry) {
    if ((entry->lanes & known) != 0) {
      known |= entry->lanes;
    }
  }
  return known;
}

bool is_ordered(Warp& warp, int lane, const Event& earlier, int earlier_lane) {
  if (earlier.block == warp.block.place) {
    if (earlier.time <= warp.block.barrier_time) {
      return true;
    }
    const bool wrote = (earlier.mode & kWrites) != 0;
    const LaneMeetings& meetings = wrote ? warp.order.synced : warp.order.converged;
    if (earlier.warp == warp.index &&
        has_lane(meetings.known_to(lane, earlier.time), earlier_lane)) {
      return true;
    }
  }
  const Knowledge acquired = warp.order.knowledge[kAcquired][lane];
  return acquired != 0 && warp.launch.pass.graph.covers(acquired, earlier, earlier_lane);
}

Knowledge joined_knowledge(Warp& warp, KnowledgeKind kind, Lanes lanes) {
  Pass& pass = warp.launch.pass;
  Knowledge all = 0;
  Knowledge previous = 0;
  for (int lane : LanesOf(warp.block.has_knowledge ? lanes : 0)) {
    const Knowledge known = warp.order.knowledge[kind][lane];
    if (known != previous) {
      all = pass.graph.join(all, known, pass.now);
      previous = known;
    }
  }
  return all;
}

void learn(Warp& warp, KnowledgeKind kind, Lanes lanes, Knowledge news) {
  if (news == 0 || !keeps_order(warp)) {
    return;
  }
  warp.block.has_knowledge = true;
  Pass& pass = warp.launch.pass;
  for (int lane : LanesOf(lanes)) {
    Knowledge& known = warp.order.knowledge[kind][lane];
    known = pass.graph.join(known, news, pass.now);
  }
}

Knowledge past_of(Warp& warp, Lanes lanes) {
  if (!keeps_order(warp)) {
    return 0;
  }
  Pass& pass = warp.launch.pass;
  const Block& block = warp.block;
  Knowledge past = joined_knowledge(warp, kAcquired, lanes);
  past = pass.graph.add(past, {block.barrier_time, block.place, kEveryWarp, kAllLanes}, pass.now);
  Lanes known = lanes;
  const auto& entries = warp.order.synced.entries;
  for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
    const bool tells_more = (entry->lanes & known) != 0 && (entry->lanes & ~known) != 0;
    if (tells_more && entry->time > block.barrier_time) {
      known |= entry->lanes;
      past = pass.graph.add(past, {entry->time, block.place, warp.index, known}, pass.now);
    }
  }
  return pass.graph.add(past, {pass.now, block.place, warp.index, lanes}, pass.now);
}

void synchronise_lanes(Warp& warp, Lanes lanes) {
  warp.order.synced.add(lanes, warp.live, warp.launch.pass.now);
  warp.order.converged.add(lanes, warp.live, warp.launch.pass.now);
  for (KnowledgeKind kind : {kAcquired, kFencedForBlock, kFencedForDevice}) {
    learn(warp, kind, lanes, joined_knowledge(warp, kind, lanes));
  }
}

void fence(Warp& warp, Lanes lanes, bool is_for_block) {
  const Knowledge past = past_of(warp, lanes);
  learn(warp, is_for_block ? kFencedForBlock : kFencedForDevice, lanes, past);
  warp.order.just_fenced |= lanes;
}

void release(Warp& warp, int lane, u64 location, bool is_update) {
  if (keeps_order(warp)) {
    Pass& pass = warp.launch.pass;
    const Knowledge for_block = warp.order.knowledge[kFencedForBlock][lane];
    const Knowledge for_device = warp.order.knowledge[kFencedForDevice][lane];
    publish(pass, warp.block.released, location, for_block, is_update);
    const bool is_shared = location >> 32 == kWindow;
    if (is_shared) {
      publish(pass, warp.block.released, location, for_device, true);
    } else {
      publish(pass, pass.released, location, for_device, is_update);
    }
  }
}

void release_to_block(Warp& warp, u64 location, Knowledge news) {
  publish(warp.launch.pass, warp.block.released, location, news, true);
}

// Real kernels seldom have the fence that the reading side formally needs, and work without it. So
// any atomic or volatile read acquires.
void acquire(Warp& warp, int lane, u64 location) {
  for (const auto* released : {&warp.block.released, &warp.launch.pass.released}) {
    if (const auto found = released->find(location); found != released->end()) {
      learn(warp, kAcquired, lane_bit(lane), found->second);
    }
  }
}

}  // namespace ptx
