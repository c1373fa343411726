// Loads, stores and atomics as a survey runs them: counted, held to their bounds, and not made.
#include <algorithm>

#include "../accesses.h"
#include "surveyor.h"

namespace ptx {
namespace {

constexpr size_t kMostTouchedRuns = 1 << 18;
constexpr s16 kUnknownByte = -1;
// These are places among the sources of a cp.async, as in `copies.cpp`.
constexpr int kCopySource = 2;
constexpr int kCopySourceSize = 4;
constexpr int kCopyDisplacement = 5;
constexpr int kCopySize = 6;

bool is_copy(const Instruction& instruction) {
  return (instruction.mode & (kReads | kWrites)) == 0;
}

bool is_load(const Instruction& instruction) {
  return (instruction.mode & (kReads | kWrites)) == kReads;
}

bool is_store(const Instruction& instruction) {
  return (instruction.mode & (kReads | kWrites)) == kWrites;
}

u32 bytes_of(const Warp& warp, const Instruction& instruction) {
  if (is_copy(instruction)) {
    return warp.words[instruction.source(kCopySize)].lanes[0];
  }
  const u32 elements =
      is_store(instruction) ? instruction.source_count - 2 : instruction.result_count;
  return std::max(elements, 1u) * element_bytes(instruction.mode);
}

}  // namespace

void Surveyor::access(const Instruction& instruction, Lanes lanes, Lanes unsure) {
  const bool copies = is_copy(instruction);
  const int place = copies ? kCopySource : 0;
  const u32 mode = copies ? u32{kReads} : instruction.mode;
  const Word* words = warp_->words;
  const s64 displacement =
      copies ? get<s64>(words + instruction.source(kCopyDisplacement), 0) : instruction.immediate;
  const u32 size = bytes_of(*warp_, instruction);
  u64 addresses[kWarpSize];
  u32 regions[kWarpSize];
  Lanes global = 0;
  Lanes known = 0;
  Lanes whole = 0;
  u64 previous = 0;
  for (int lane : LanesOf(lanes)) {
    Doubt of_mask = has_lane(unsure, lane) ? facts_[instruction.guard].doubt(lane) : 0;
    u32 bytes = size;
    if (copies) {
      of_mask = std::max(of_mask, doubt_of(instruction, kCopySourceSize, lane));
      bytes = of_mask != 0 ? size : words[instruction.source(kCopySourceSize)].lanes[lane];
    }
    const Word* base = words + instruction.source(place);
    u64& address = addresses[lane] = get<u64>(base, lane) + displacement;
    if ((mode & kInWindow) != 0) {
      address = u64{kWindow} << 32 | static_cast<u32>(address);
    }
    const Doubt doubt = doubt_of(instruction, place, lane);
    known |= doubt == 0 && of_mask == 0 ? lane_bit(lane) : 0;
    if (address >> 32 == kWindow || bytes == 0) {
      continue;
    }
    u32& region = regions[lane] =
        launch_.memory.region_of(words[instruction.source(place + 1)].lanes[lane]);
    if (region == 0 && doubt == 0) {
      region = launch_.memory.region_at(address, 1);
    }
    require_no_wrap(of_mask, instruction, lane, kUsedAsBranch, 0);
    require_no_wrap(doubt, instruction, lane, kUsedAsAddress, region);
    events_[instruction.index] |= of_mask != 0 ? kWasGuessed : 0;
    // Lanes that share an address make one request.
    if (std::exchange(previous, address) != address || doubt != 0 || global == 0) {
      count_access(instruction, region, address, bytes, doubt);
    }
    global |= lane_bit(lane);
    whole |= bytes == size ? lane_bit(lane) : 0;
  }
  if (checks_bounds_) {
    Targets targets(*warp_, instruction, whole & known, size, mode, place, displacement);
    for (Target target; targets.next(target);) {
    }
  }
  for (int lane : LanesOf(copies ? 0 : lanes)) {
    if (!has_lane(global, lane)) {
      access_local(instruction, lane, addresses[lane], has_lane(known, lane));
    } else if (is_load(instruction) && has_lane(known, lane)) {
      load_data(instruction, lane, regions[lane], addresses[lane]);
    } else {
      set_loaded(instruction, lane, nullptr);
    }
  }
}

void Surveyor::count_access(const Instruction& instruction, u32 region, u64 address, u32 bytes,
                            Doubt doubt) {
  if (region == plan_.parameters_region) {
    return;
  }
  Tally& tally = tallies_[u64{instruction.index} << 32 | region];
  RegionTraffic& total = tally.total;
  total.instruction = instruction.index;
  total.region = region;
  tally.block_bytes += bytes;
  block_executions_[instruction.index].bytes += bytes;
  if (doubt != 0 || region == 0) {
    total.follows_data = 1;
    if (doubt >= kProductOfUnknown && doubt < kWrapped) {
      total.product_of_data = 1 + instruction_of(doubt);
    }
    return;
  }
  const Area& area = launch_.memory.area_of(region);
  const u64 offset = address - area.address;
  if (offset >= area.size) {
    return;
  }
  total.high = std::max(total.high, offset + bytes);
  if (!is_probing_ || touched_.size() == kMostTouchedRuns) {
    return;
  }
  TouchedRun* last = touched_.empty() ? nullptr : &touched_.back();
  if (last != nullptr && last->instruction == instruction.index && last->storage == region &&
      last->offset + last->length == offset) {
    last->length += bytes;
  } else {
    touched_.push_back({offset, bytes, region, instruction.index, block_.place, instruction.mode});
  }
}

// Loaded indices may be out of date, because the launches that would have written them did not run.
void Surveyor::load_data(const Instruction& instruction, int lane, u32 region, u64 address) {
  const Area& area = launch_.memory.area_of(region);
  const u64 offset = address - area.address;
  const bool is_stale = region < plan_.region_count && plan_.stale_regions[region] != 0;
  if (is_stale || area.data == nullptr || !area.allows(offset, bytes_of(*warp_, instruction))) {
    return set_loaded(instruction, lane, nullptr);
  }
  if (region != plan_.parameters_region && (plan_.steps[instruction.index].flags & kKeepsValues)) {
    checks_bounds_ = false;
  }
  set_loaded(instruction, lane, area.data + offset);
}

// With no bytes, the results are unknown.
void Surveyor::set_loaded(const Instruction& instruction, int lane, const u8* bytes) {
  const u32 size = element_bytes(instruction.mode);
  for (int place = 0; place < instruction.result_count; ++place) {
    u64 value = 0;
    if (bytes != nullptr) {
      std::memcpy(&value, bytes + place * size, size);
    }
    if (const u32 spare = 64 - 8 * size; (instruction.mode & kSigned) != 0) {
      value = static_cast<u64>(static_cast<s64>(value << spare) >> spare);
    }
    Word* result = warp_->words + instruction.result(place);
    size == 8 ? put<u64>(result, lane, value) : put<u32>(result, lane, static_cast<u32>(value));
  }
  set_doubts(instruction, lane, bytes != nullptr ? 0 : doubt_of_unknown(instruction));
}

// A thread's own arrays are followed. Shared memory is not, since warps run apart.
void Surveyor::access_local(const Instruction& instruction, int lane, u64 address, bool is_known) {
  const Array* array = block_.array_near(address);
  const bool is_kept = (plan_.steps[instruction.index].flags & kKeepsValues) != 0;
  if (array == nullptr || array->space != Space::kLocal || !is_kept) {
    return set_loaded(instruction, lane, nullptr);
  }
  std::vector<s16>& all = locals_[array->index];
  all.resize(array->size * kWarpSize, kUnknownByte);
  s16* own = all.data() + array->size * lane;
  const u64 offset = address - array->address;
  const u32 bytes = bytes_of(*warp_, instruction);
  is_known = is_known && array->allows(offset, bytes);
  if (!is_store(instruction)) {
    u8 loaded[kMostAccessBytes];
    is_known = is_known && std::count(own + offset, own + offset + bytes, kUnknownByte) == 0;
    std::copy_n(own + (is_known ? offset : 0), is_known ? bytes : 0, loaded);
    return set_loaded(instruction, lane, is_known ? loaded : nullptr);
  }
  if (!is_known) {
    std::fill_n(own, array->size, kUnknownByte);
    return;
  }
  const u32 size = element_bytes(instruction.mode);
  for (u32 byte = 0; byte < bytes; ++byte) {
    const int place = static_cast<int>(2 + byte / size);
    const u64 value = get<u64>(warp_->words + instruction.source(place), lane);
    const WordFacts& facts = facts_[instruction.source(place)];
    const bool has_wrapped =
        size == 4 && has_lane(facts.tracked, lane) && !fits_int32(facts.true_values[lane]);
    const bool is_sure = doubt_of(instruction, place, lane) == 0 && !has_wrapped;
    const s16 stored = is_sure ? static_cast<s16>(value >> 8 * (byte % size) & 0xff) : kUnknownByte;
    local_changes_ += std::exchange(own[offset + byte], stored) != stored ? 1 : 0;
  }
}

}  // namespace ptx
