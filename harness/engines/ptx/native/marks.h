// Marks on values that cannot be trusted, because nobody wrote them or a race decided them.
//
// Reading such a value is no fault. It becomes one when it reaches a result, an address or a
// branch.
#pragma once

#include "program.h"

namespace ptx {

struct Warp;

// The mark of 32 bits is 0, or from the top: 2 bits of MarkKind, a number, and a bit for each byte.
using Mark = u32;
constexpr Mark kMarkedBytes = 0xf;

enum MarkKind : u32 {
  kExplained,    // The number is one of the block's causes.
  kNeverSet,     // In a register. The number is the instruction that first read it.
  kNeverStored,  // In shared or local memory.
  kBeingCopied,  // In shared memory. The number is the instruction of the cp.async.
};

constexpr Mark make_mark(MarkKind kind, u32 number) {
  return kind << 30 | number << 4 | kMarkedBytes;
}

inline MarkKind kind_of(Mark mark) {
  return static_cast<MarkKind>(mark >> 30);
}

inline u32 number_of(Mark mark) {
  return mark << 2 >> 6;
}

// The same cause on other bytes.
inline Mark on_bytes(Mark mark, u32 bytes) {
  const u32 kept = bytes & kMarkedBytes;
  return kept == 0 ? 0 : (mark & ~kMarkedBytes) | kept;
}

// A mark for a new cause. It is 0 in an exact run, which follows a run that has checked all this.
Mark explain(Warp& warp, const Fault& cause);

Mark mark_of(const Warp& warp, const Instruction& reader, u32 word, int lane);
void set_mark(Warp& warp, u32 word, int lane, Mark mark);

// Reports that a marked value has been used.
void report_use(Warp& warp, const Instruction& user, int lane, Mark mark, Use use);

// Reports any of these lanes in which the word is marked.
void require_unmarked(Warp& warp, const Instruction& user, u32 word, Lanes lanes, Use use);

// Runs a handler that computes, with marked sources in the `suspect` lanes.
void compute_marked(Warp& warp, const Instruction& instruction, Lanes lanes, Lanes suspect,
                    Handler run);

}  // namespace ptx
