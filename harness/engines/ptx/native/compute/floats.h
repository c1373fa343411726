// Reads and writes the operands of float instructions as float64, in a usual and in an exact run.
#pragma once

#include <span>

#include "../exact/run.h"
#include "formats.h"
#include "lanewise.h"

namespace ptx {

// `FloatFlag` in `decode/compute/forms.py` has the same numbers.
enum FloatFlag : u8 {
  kPairs = 1,
  kFlushesSources = 2,
  kFlushesResult = 4,
  kClampsToUnit = 8,
  kClampsNegative = 16,
  kClampsToFinite = 32,
};

// The mode of a float instruction.
struct FloatMode {
  Format result;
  Format source;
  Direction direction;
  u8 flags;

  bool has(FloatFlag flag) const {
    return (flags & flag) != 0;
  }
  int parts() const {
    return has(kPairs) ? 2 : 1;
  }
};

inline FloatMode float_mode(const Instruction& instruction) {
  return std::bit_cast<FloatMode>(instruction.mode);
}

// One execution of an instruction.
struct Execution {
  Registers& registers;
  const Instruction& instruction;
  Lanes lanes;

  bool is_exact() const {
    return registers.exact != nullptr;
  }

  // Reads a source. An exact run takes its shadows, and never flushes.
  void read(int place, Format format, int part, bool flushes, Floats& values) const;

  // Does nothing in a usual run.
  void pass_site(Rounded kind, Format format, Floats& values) const;

  // The site of a result, which is an accumulator's if the instruction adds to a narrow sum.
  void pass_result_site(Rounded kind, Format format, Floats& values) const;

  // Writes a result that is one float or a pair. An exact run keeps the values as its shadows.
  void write(int place, Format format, Direction direction, std::span<const Floats> parts) const;
};

// Applies the mode's `.sat`, `.relu`, `.satfinite` and `.ftz` to a result.
void clamp_result(FloatMode mode, bool is_exact, Floats& values);

// What kind of arithmetic an operation is, for its rounding sites.
enum class Arithmetic : u8 { kLossless, kSum, kProduct, kProductAndSum, kOther };

using FloatOperation = void (*)(const Floats* sources, const Execution& execution, Floats& result);

// Runs an operation of any format and mode.
void run_float_operation(FloatOperation operation, Arithmetic arithmetic,
                         const Execution& execution);

template <FloatOperation kOperation, Arithmetic kArithmetic>
void run_on_floats(Registers& registers, const Instruction& instruction, Lanes lanes) {
  run_float_operation(kOperation, kArithmetic, {registers, instruction, lanes});
}

template <class Compute>
inline double apply_to_lane(const Floats* sources, int lane) {
  if constexpr (std::is_invocable_v<Compute, double>) {
    return Compute{}(sources[0].lanes[lane]);
  } else if constexpr (std::is_invocable_v<Compute, double, double>) {
    return Compute{}(sources[0].lanes[lane], sources[1].lanes[lane]);
  } else {
    return Compute{}(sources[0].lanes[lane], sources[1].lanes[lane], sources[2].lanes[lane]);
  }
}

// A handler that serves both kinds of run.
inline Handlers for_both_runs(Handler handler) {
  return {handler, handler};
}

}  // namespace ptx
