// The steps that loads, stores, atomics and copies share: bounds, and the reading and writing of
// bytes with their marks.
#pragma once

#include "machine.h"

namespace ptx {

constexpr int kMostAccessBytes = 32;

// Lanes of one access that fall in the same area. Every offset is in bounds, even in other lanes.
struct Target {
  Area* area;
  u32 region;
  Lanes lanes;
  u32 bytes;
  alignas(64) u64 offsets[kWarpSize];
};

// Splits the lanes of an access into targets, and reports those that are misaligned or out of
// bounds.
class Targets {
 public:
  // The address is the instruction's source at `place`, and its origin is the next source.
  Targets(Warp& warp, const Instruction& instruction, Lanes lanes, u32 bytes, u32 mode, int place,
          s64 displacement);

  bool next(Target& target);

 private:
  bool find_area(int lane, Target& target);
  Lanes lanes_inside(int lane, Target& target) const;
  Fault fault_at(Problem problem, int lane, const Target& target) const;

  Warp& warp_;
  const Instruction& instruction_;
  Lanes rest_;
  u32 bytes_;
  const Word& origins_;
  alignas(64) u64 addresses_[kWarpSize];
};

// The bytes that each lane stores.
struct Payload {
  alignas(64) u8 bytes[kWarpSize][kMostAccessBytes];
  Lanes marked = 0;
  Mark marks[kWarpSize][kMostAccessBytes];  // One for each byte, and set only in the marked lanes.
};

Event new_event(Warp& warp, const Instruction& instruction, u32 mode);

// A fault at a byte of one lane's access.
Fault fault_in(Problem problem, const Warp& warp, const Instruction& instruction,
               const Target& target, int lane, u32 byte);

inline u64 location_of(const Target& target, int lane) {
  return target.area->address + target.offsets[lane];
}

// Checks a read for races. It returns the lanes that got a marked byte, and fills their marks.
Lanes check_read(Warp& warp, const Instruction& instruction, const Target& target,
                 const Event& event, bool may_be_unwritten, Mark (*marks)[kMostAccessBytes]);

// The mark that a lane gets by reading one byte, apart from races.
Mark mark_in_memory(Warp& warp, const Instruction& instruction, const Target& target, int lane,
                    u32 byte);

void set_mark_in_memory(Area& area, u64 offset, Mark mark);

// Reports a lane's write to global memory as racy, or marks the bytes in shared memory.
void settle_conflict(Warp& warp, const Instruction& instruction, const Target& target, int lane,
                     const Conflict& conflict);

// Checks and stores the payload. Returns the lanes that changed memory.
Lanes write_payload(Warp& warp, const Instruction& instruction, const Target& target,
                    const Event& event, const Payload& payload);

// Acquires what was released at the lanes' addresses, and notes whether they only wait.
void observe(Warp& warp, const Instruction& instruction, const Target& target);

void log_touched(Warp& warp, const Target& target, const Event& event);

// The shadow of the element whose top byte is at this offset, or null if none ends there.
inline double* shadow_at(const Area& area, u64 offset) {
  if (area.shadows == nullptr || ((offset + 1) & (area.shadow_step - 1)) != 0) {
    return nullptr;
  }
  return area.shadows + (offset >> std::countr_zero(area.shadow_step));
}

// Calls `visit` with a size from 1 to 32 bytes as a constant, so that copies of it are single
// moves.
template <class Visit>
inline auto with_size(u32 bytes, Visit visit) {
  switch (bytes) {
    case 1:
      return visit(std::integral_constant<u32, 1>());
    case 2:
      return visit(std::integral_constant<u32, 2>());
    case 4:
      return visit(std::integral_constant<u32, 4>());
    case 8:
      return visit(std::integral_constant<u32, 8>());
    case 16:
      return visit(std::integral_constant<u32, 16>());
    default:
      return visit(std::integral_constant<u32, 32>());
  }
}

}  // namespace ptx
