// Keeps a tensor's bits and its shadows in step, before and after a launch.
#pragma once

#include "run.h"

namespace ptx {

// Whether every element is its shadow, rounded to the nearest.
bool mirrors(u8* data, const double* shadows, u64 count, Format format);

// Reads each element that a launch has left apart from its shadow, as an instruction would. That
// value becomes its shadow, and its bits mirror any shadow that was stored with them.
void settle(ExactRun& run, u8* data, double* shadows, u64 count, Format format);

}  // namespace ptx
