// Follows floats through the integer instructions that pack, unpack and alter their bits.
#pragma once

#include <array>

#include "../registers.h"

namespace ptx {

// Copies the given lanes of one half's shadows. With no `from`, it clears them.
void set_shadows(double* to, const double* from, Lanes lanes);

void clear_result_shadows(Registers& registers, const Instruction& instruction, Lanes lanes);

// Runs a handler with one result. Each half of that gets the shadow of the half that it came from.
void follow_floats(Handler run, Registers& registers, const Instruction& instruction, Lanes lanes);

// The shadows of one value of up to 64 bits, from its lowest half on.
using ValueShadows = std::array<double, 4>;

ValueShadows shadows_in_lane(const Registers& registers, u32 word, int bytes, int lane);

// Orders two integers with the same bits by the floats that they stand for: -1, 0 or 1. A loop
// round a compare-and-swap would otherwise miss an addend too small to change the bits.
int order_of_shadows(u64 bits, int halves, const ValueShadows& a, const ValueShadows& b);

// Notes that a half of `word` goes on as bits, and that its shadow does not. The shadows of both
// halves are given.
void lose_shadow(ExactRun& run, u32 line, u32 word, int half, std::array<double, 2> shadows);

}  // namespace ptx
