// The state of an exact run, and its rounding sites.
#pragma once

#include "../compute/formats.h"
#include "../registers.h"

namespace ptx {

// These are in the order of `Rounded` in `engines/core/sites.py`.
enum class Rounded : u8 { kResult, kCast, kOperand, kAccumulator, kConstant, kKept };

// The number of the line of a site that belongs to none.
constexpr u32 kNoLine = 0;

struct Site {
  u32 line;
  Rounded kind;
  Format format;
};

// What the run does at one site. This and `ExactRun` must agree with `exact/native_run.py`.
struct SiteRounding {
  enum Method : u32 { kNotAsked, kLeave, kScale, kToBits, kToFormat, kCallBack };

  Method method;
  u32 precision;  // The count of significant bits, or a `Format`.
  u32 spares_lossless;
  u32 watches;  // It calls back if a value is not finite afterwards.
  double stretch;
};

// What `exact/sums.py` has found out about an instruction.
enum Role : u8 { kAccumulates = 1, kIsSummed = 2 };

struct ExactRun {
  const u32* lines;  // These two are by instruction.
  const u8* roles;
  SiteRounding* sites;                                 // By line, then kind, then format.
  void (*plan)(u32 site);                              // Fills in a site when it is first met.
  void (*round)(u32 site, double* values, u32 count);  // Calls the run's rounder.
  u32 is_literal;                                      // These three are as in `BitCasts`.
  u32 has_lost_bits;
  u32 has_restored;
  u32 narrow_loss;  // 1 plus the line that first lost the shadow of a 16-bit float, or 0.
};

inline bool has_shadows(Format format) {
  return format <= Format::kTf32;
}

inline u32 line_of(const ExactRun& run, const Instruction& instruction) {
  return run.lines[instruction.index];
}

inline bool has_role(const ExactRun& run, const Instruction& instruction, Role role) {
  return (run.roles[instruction.index] & role) != 0;
}

inline Rounded kind_of_result(const ExactRun& run, const Instruction& instruction, Rounded kind,
                              Format format) {
  const bool accumulates = is_16_bit(format) && has_role(run, instruction, kAccumulates);
  return accumulates ? Rounded::kAccumulator : kind;
}

// Does to the values what the run's rounder does at the site, and says whether that is anything.
// Lanes that are not given may change too.
bool round_at_site(ExactRun& run, Site site, Lanes lanes, Floats& values);

}  // namespace ptx
