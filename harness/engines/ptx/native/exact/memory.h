// What stores and atomic updates do to shadows.
#pragma once

#include "../accesses.h"

namespace ptx {

// Stores the shadow of one half of a register, whose top byte goes to that offset.
void store_shadow(Warp& warp, const Instruction& instruction, const Area& area, u64 offset,
                  u32 word, u32 half, int lane);

// Does one lane's atomic update on the shadows, and gives its result the old ones. `bits` is what a
// usual run would store, and the bits to store instead are returned.
u64 update_shadows(Warp& warp, const Instruction& instruction, const Target& target, int lane,
                   u64 old_bits, u64 bits);

}  // namespace ptx
