// Decides which value a float has in an exact run, from its bits and its shadow.
//
// Integer instructions and memory carry shadows without knowing what they belong to. So a shadow
// counts only if the bits are a rounding of it, or lie within a step of that.
#pragma once

#include "run.h"

namespace ptx {

// Whether `value`, which was read in `format`, is what rounding the shadow gives, but for its sign.
bool agrees(double value, double shadow, Format format);

// `values` has what the bits say. This replaces them with the values to go on with.
void take_shadows(ExactRun& run, u32 line, Format format, const double* shadows, Lanes lanes,
                  Floats& values);

}  // namespace ptx
