// Loads and stores. Their first two sources are the address and its origin.
#include <algorithm>

#include "accesses.h"
#include "exact/memory.h"

namespace ptx {
namespace {

// An access as pieces of at most 4 bytes, each of which has a word of its own.
struct Pieces {
  Pieces(const Instruction& instruction, const u32* operands, u32 elements) {
    const u32 words = element_bytes(instruction.mode) == 8 ? 2 : 1;
    size = element_bytes(instruction.mode) / words;
    count = elements * words;
    for (u32 piece = 0; piece < count; ++piece) {
      word[piece] = operands[piece >> (words - 1)] + (piece & (words - 1));
    }
  }

  u32 size;
  u32 count;
  u32 word[kMostAccessBytes];
};

template <class T>
void gather(Word& result, const Target& target, u32 at) {
  const u8* data = target.area->data + at;
  fill<T>(&result, target.lanes, [&](int lane) {
    T value;
    std::memcpy(&value, data + target.offsets[lane], sizeof(T));
    return value;
  });
}

void gather_piece(Word& result, const Target& target, u32 at, u32 size, bool is_signed) {
  if (size == 4) {
    gather<u32>(result, target, at);
  } else if (size == 2) {
    is_signed ? gather<s16>(result, target, at) : gather<u16>(result, target, at);
  } else {
    is_signed ? gather<s8>(result, target, at) : gather<u8>(result, target, at);
  }
}

// A quick test, which any piece of an unwritten element passes.
bool looks_unwritten(const Word& word, Lanes lanes, u32 size) {
  const Lanes alike = lanes_where([&](int lane) {
    const u32 value = word.lanes[lane];
    return ((value & 0xffff) == 0x7ffa) | (value >> 16 == 0x7ffa);
  });
  return size == 1 || (alike & lanes) != 0;
}

Mark mark_of_piece(const Mark* marks, u32 size, bool is_signed) {
  Mark cause = 0;
  u32 bytes = 0;
  for (u32 byte = 0; byte < size; ++byte) {
    cause = cause != 0 ? cause : marks[byte];
    bytes |= marks[byte] != 0 ? 1 << byte : 0;
  }
  if (is_signed && marks[size - 1] != 0) {
    bytes |= kMarkedBytes << size;
  }
  return on_bytes(cause, bytes);
}

// The byte of a piece with which the shadow of each of its halves travels.
u32 top_byte(u32 size, u32 half) {
  return std::min(size, 2 * half + 2) - 1;
}

void load_shadows(Warp& warp, const Target& target, const Pieces& pieces) {
  for (u32 piece = 0; piece < pieces.count; ++piece) {
    for (u32 half = 0; half < 2; ++half) {
      double* shadows = warp.shadows[pieces.word[piece]].halves[half];
      const u32 byte = piece * pieces.size + top_byte(pieces.size, half);
      for (int lane : LanesOf(target.lanes)) {
        const double* shadow = shadow_at(*target.area, target.offsets[lane] + byte);
        shadows[lane] = shadow != nullptr && 2 * half < pieces.size ? *shadow : kNoShadow;
      }
    }
  }
}

void store_shadows(Warp& warp, const Instruction& instruction, const Target& target,
                   const Pieces& pieces) {
  for (u32 piece = 0; piece < pieces.count; ++piece) {
    for (u32 half = 0; 2 * half < pieces.size; ++half) {
      const u32 byte = piece * pieces.size + top_byte(pieces.size, half);
      for (int lane : LanesOf(target.lanes)) {
        store_shadow(warp, instruction, *target.area, target.offsets[lane] + byte,
                     pieces.word[piece], half, lane);
      }
    }
  }
}

void load(Warp& warp, const Instruction& instruction, Lanes lanes) {
  const Pieces pieces(instruction, instruction.operands, instruction.result_count);
  const u32 mode = instruction.mode;
  const bool is_signed = (mode & kSigned) != 0;
  const Event event = new_event(warp, instruction, mode);
  Targets targets(warp, instruction, lanes, pieces.count * pieces.size, mode, 0,
                  instruction.immediate);
  for (Target target; targets.next(target); lanes &= ~target.lanes) {
    bool may_be_unwritten = false;
    for (u32 piece = 0; piece < pieces.count; ++piece) {
      Word& result = warp.words[pieces.word[piece]];
      gather_piece(result, target, piece * pieces.size, pieces.size, is_signed);
      warp.marked[pieces.word[piece]] &= ~target.lanes;
      if (target.area->unwritten_size != 0) {
        may_be_unwritten |= looks_unwritten(result, target.lanes, pieces.size);
      }
    }
    if ((mode & kObserves) != 0) {
      observe(warp, instruction, target);
    }
    Mark marks[kWarpSize][kMostAccessBytes];
    for (int lane :
         LanesOf(check_read(warp, instruction, target, event, may_be_unwritten, marks))) {
      for (u32 piece = 0; piece < pieces.count; ++piece) {
        const Mark mark = mark_of_piece(&marks[lane][piece * pieces.size], pieces.size, is_signed);
        set_mark(warp, pieces.word[piece], lane, mark);
      }
    }
    if (warp.shadows != nullptr) {
      load_shadows(warp, target, pieces);
    }
    log_touched(warp, target, event);
  }
  // The lanes that are left were out of bounds, and that fault is waived.
  for (u32 piece = 0; lanes != 0 && piece < pieces.count; ++piece) {
    copy_lanes(warp.words[pieces.word[piece]], Word{}, lanes);
    warp.marked[pieces.word[piece]] &= ~lanes;
  }
}

void fill_payload(Payload& payload, const Warp& warp, const Instruction& instruction,
                  const Pieces& pieces, Lanes lanes) {
  for (u32 piece = 0; piece < pieces.count; ++piece) {
    const Word& word = warp.words[pieces.word[piece]];
    // A narrow piece spills into the place of the next, which is filled after it.
    const u32 at = piece * pieces.size;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      std::memcpy(&payload.bytes[lane][at], &word.lanes[lane], 4);
    }
    payload.marked |= warp.marked[pieces.word[piece]] & lanes;
  }
  for (int lane : LanesOf(payload.marked)) {
    for (u32 byte = 0; byte < pieces.count * pieces.size; ++byte) {
      const Mark mark = mark_of(warp, instruction, pieces.word[byte / pieces.size], lane);
      payload.marks[lane][byte] = has_lane(mark, byte % pieces.size) ? mark : 0;
    }
  }
}

void store(Warp& warp, const Instruction& instruction, Lanes lanes) {
  const Pieces pieces(instruction, instruction.operands + 2, instruction.source_count - 2);
  const u32 mode = instruction.mode;
  if ((mode & kReleases) != 0) {
    fence(warp, lanes, (mode & kBlockScope) != 0);
  }
  Payload payload;
  fill_payload(payload, warp, instruction, pieces, lanes);
  Event event = new_event(warp, instruction, mode);
  Targets targets(warp, instruction, lanes, pieces.count * pieces.size, mode, 0,
                  instruction.immediate);
  for (Target target; targets.next(target);) {
    // Real kernels drop a lock or raise a flag with a plain store, by one thread, after a fence.
    if (target.area->space == Space::kGlobal) {
      if (std::has_single_bit(lanes) && (warp.order.just_fenced & lanes) != 0) {
        event.mode |= kFlag;
      }
      warp.order.just_fenced &= ~lanes;
    }
    write_payload(warp, instruction, target, event, payload);
    for (int lane : LanesOf((event.mode & (kAtomic | kVolatile | kFlag)) != 0 ? target.lanes : 0)) {
      release(warp, lane, location_of(target, lane), false);
    }
    if (warp.shadows != nullptr) {
      store_shadows(warp, instruction, target, pieces);
    }
  }
}

void order_memory(Warp& warp, const Instruction& instruction, Lanes lanes) {
  fence(warp, lanes, (instruction.mode & kBlockScope) != 0);
}

// The instruction loads the rows of an ldmatrix, which only some lanes have addresses for.
void load_rows(Warp& warp, const Instruction& instruction, Lanes lanes) {
  const u32 rows = warp.words[instruction.source(2)].lanes[0];
  const Lanes loading = rows < kWarpSize ? lane_bit(rows) - 1 : kAllLanes;
  load(warp, instruction, lanes & loading);
  for (int result = 0; result < instruction.result_count; ++result) {
    warp.marked[instruction.result(result)] &= loading;
  }
}

}  // namespace

void add_transfers(OperationTable& table) {
  table["machine.load"].effect = load;
  table["machine.load_rows"].effect = load_rows;
  table["machine.store"].effect = store;
  table["machine.fence"].effect = order_memory;
}

}  // namespace ptx
