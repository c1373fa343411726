// Finds the area of each lane's address, and checks its bounds and its alignment.
#include "accesses.h"

namespace ptx {

Targets::Targets(Warp& warp, const Instruction& instruction, Lanes lanes, u32 bytes, u32 mode,
                 int place, s64 displacement)
    : warp_(warp),
      instruction_(instruction),
      rest_(lanes),
      bytes_(bytes),
      origins_(warp.words[instruction.source(place + 1)]) {
  const u32 word = instruction.source(place);
  const Word* address = warp.words + word;
  const u32 words = (mode & kInWindow) != 0 ? 1 : 2;
  if (((warp.marked[word] | warp.marked[word + words - 1]) & lanes) != 0) {
    require_unmarked(warp, instruction, word, lanes, kUsedAsAddress);
    require_unmarked(warp, instruction, word + words - 1, lanes, kUsedAsAddress);
  }
  if ((mode & kInWindow) != 0) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      addresses_[lane] =
          u64{kWindow} << 32 | (address->lanes[lane] + static_cast<u32>(displacement));
    }
  } else {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      addresses_[lane] = get<u64>(address, lane) + displacement;
    }
  }
}

bool Targets::find_area(int lane, Target& target) {
  const u64 address = addresses_[lane];
  target.region = 0;
  if (address >> 32 == kWindow) {
    target.area = warp_.block.array_near(address);
    return target.area != nullptr;
  }
  GlobalMemory& memory = warp_.launch.memory;
  try {
    target.region = memory.region_of(origins_.lanes[lane]);
    if (target.region == 0) {
      target.region = memory.region_at(address, bytes_);
    }
  } catch (Fault& raised) {
    raised.actor = actor_of(warp_, instruction_, lane);
    throw;
  }
  target.area = target.region != 0 ? &memory.area_of(target.region) : nullptr;
  return target.area != nullptr;
}

// The lanes that share the given lane's origin, and whose access the area allows.
Lanes Targets::lanes_inside(int lane, Target& target) const {
  const Area& area = *target.area;
  if (area.high - area.low < bytes_) {
    return 0;
  }
  const u64 start = area.address + area.low;
  const u64 room = area.high - area.low - bytes_;
  const u64 low = area.low;
  const u64 low_bits = bytes_ - 1;
  u64 strays = 0;
  for (int each = 0; each < kWarpSize; ++each) {
    const u64 distance = addresses_[each] - start;
    target.offsets[each] = distance + low;
    strays |= (distance | (room - distance)) >> 63 | (addresses_[each] & low_bits);
  }
  Lanes inside = rest_;
  if (strays != 0) {
    inside &= lanes_where([&](int each) {
      return (addresses_[each] - start <= room) & ((addresses_[each] & low_bits) == 0);
    });
  }
  if (area.space == Space::kGlobal) {
    const Origin origin = origins_.lanes[lane];
    inside &= ~lanes_where([&](int each) { return origins_.lanes[each] ^ origin; });
  }
  for (int each : LanesOf(area.allowed != nullptr ? inside : 0)) {
    if (!area.allows(target.offsets[each], bytes_)) {
      inside &= ~lane_bit(each);
    }
  }
  return inside;
}

Fault Targets::fault_at(Problem problem, int lane, const Target& target) const {
  Fault fault = fault_of(problem, warp_, instruction_, lane);
  fault.offset = static_cast<s64>(addresses_[lane]);
  if (const Area* area = target.area) {
    fault.in_array = area->space != Space::kGlobal;
    fault.area = fault.in_array ? area->index : target.region;
    u64 offset = addresses_[lane] - area->address;
    // A vector is reported at its first byte that is out of bounds.
    while (problem == kOutOfBounds && area->allows(offset, 1)) {
      ++offset;
    }
    fault.offset = static_cast<s64>(offset);
  }
  return fault;
}

bool Targets::next(Target& target) {
  while (rest_ != 0) {
    const int lane = first_lane(rest_);
    target.bytes = bytes_;
    target.lanes = find_area(lane, target) ? lanes_inside(lane, target) : 0;
    if (!has_lane(target.lanes, lane)) {
      const Area* area = target.area;
      if (area != nullptr && addresses_[lane] % bytes_ != 0) {
        throw fault_at(kMisaligned, lane, target);
      }
      warp_.launch.report(fault_at(kOutOfBounds, lane, target));
      // The fault is waived. The access is made if it stays in the allocation.
      rest_ &= ~lane_bit(lane);
      const u64 offset = area != nullptr ? addresses_[lane] - area->address : 0;
      if (area == nullptr || area->size < bytes_ || offset > area->size - bytes_) {
        continue;
      }
      target.lanes = lane_bit(lane);
      target.offsets[lane] = offset;
    }
    rest_ &= ~target.lanes;
    if (const u64 stride = target.area->thread_stride; stride != 0) {
      for (int each : LanesOf(target.lanes)) {
        target.offsets[each] += (warp_.index * kWarpSize + each) * stride;
      }
    }
    for (int each : LanesOf(~target.lanes)) {
      target.offsets[each] = target.offsets[lane];
    }
    return true;
  }
  return false;
}

}  // namespace ptx
