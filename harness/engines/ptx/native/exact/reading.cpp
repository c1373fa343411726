#include "reading.h"

#include "../compute/lanewise.h"

namespace ptx {
namespace {

// Whether a value has no more significant bits than that. Zero and infinity have none.
inline bool fits(double value, int bits) {
  return std::bit_cast<u64>(value) << (11 + bits) == 0;
}

// How far from its shadow a rounded value may lie.
struct Nearness {
  double share;
  double least;
  double largest;  // All beyond this may have overflowed.
};

// A float32 that fits a bfloat16 may be one, widened by a shift. Any other has room for the errors
// that a run gives to constants.
constexpr Nearness kOfHalf = {0x1p-11, 0x1p-25, 65504};
constexpr Nearness kOfBfloat = {0x1p-8, 0x1p-134, 0x1.fep127};
constexpr double kShareOfFloat32 = 0x1p-21;

inline bool is_near(double value, double shadow, Nearness nearness) {
  const double size = std::fabs(value) > nearness.largest ? nearness.largest : std::fabs(value);
  const double other = std::fabs(shadow) > nearness.largest ? nearness.largest : std::fabs(shadow);
  return std::fabs(size - other) <= size * nearness.share + nearness.least;
}

inline Nearness nearness_of(double value, bool is_half) {
  const double share = fits(value, 8) ? kOfBfloat.share : kShareOfFloat32;
  return is_half ? kOfHalf : Nearness{share, kOfBfloat.least, kOfBfloat.largest};
}

// Two steps, since a float is rounded once to give its bits, and they may be rounded again.
bool is_within_a_step(double value, double shadow, Format format) {
  const bool is_bfloat = format != Format::kHalf && fits(value, 8);
  Nearness nearness = nearness_of(value, format == Format::kHalf);
  nearness.share = is_bfloat ? 0x1p-6 : 0x1p-9;
  nearness.least *= 4;
  return std::isfinite(value) && is_near(value, shadow, nearness);
}

// Whole numbers and those of few bits are what a dequantiser makes, and it makes them exactly.
inline bool looks_unrounded(double value) {
  return fits(value, 4) | (value == std::rint(value)) | (value != value);
}

Format narrowest_format(const Floats& values, Lanes lanes, Format read, Format otherwise) {
  if (is_16_bit(read)) {
    return read;
  }
  const Lanes fitting = lanes_where([&](int lane) { return fits(values.lanes[lane], 8); });
  return (lanes & ~fitting) == 0 ? Format::kBfloat : otherwise;
}

// Bits with no shadow are a parameter's, a table's or the work of integer instructions. Unless they
// look unrounded, something has rounded them that the run cannot undo.
void keep_rounding(ExactRun& run, u32 line, Format read, Lanes lanes, Floats& values) {
  const Format format = narrowest_format(values, lanes, read, Format::kFloat32);
  if (format == Format::kFloat32) {
    line = kNoLine;  // A value must be moved alike wherever it is read.
    lanes &= ~lanes_where([&](int lane) { return looks_unrounded(values.lanes[lane]); });
  } else if (run.is_literal != 0) {
    return;
  }
  Floats moved = values;
  if (lanes != 0 && round_at_site(run, {line, Rounded::kKept, format}, lanes, moved)) {
    set_shadows(values.lanes, moved.lanes, lanes);
  }
}

// Returns the lanes whose shadows count, given those that agree with their bits.
Lanes judge_others(ExactRun& run, u32 line, Format format, const double* shadows, Lanes lanes,
                   Lanes agreeing, Floats& values) {
  const Lanes shadowed = lanes_where([&](int lane) { return is_shadow(shadows[lane]); });
  Lanes restored = 0;
  Lanes altered = 0;
  for (int lane : LanesOf(lanes & shadowed & ~agreeing)) {
    if (is_within_a_step(values.lanes[lane], shadows[lane], format)) {
      restored |= 1u << lane;
    } else if (!std::isnan(values.lanes[lane])) {
      altered |= 1u << lane;
    }
  }
  const Lanes plain = lanes_where([&](int lane) { return looks_unrounded(values.lanes[lane]); });
  if ((altered | (lanes & ~shadowed & ~plain)) != 0) {
    keep_rounding(run, line, format, altered | (lanes & ~shadowed), values);
  }
  if (restored == 0) {
    return agreeing;
  }
  // Where this rounding is switched on, it is the trick's own, which may be a stochastic one.
  Floats unused = values;
  const Site site = {line, Rounded::kCast,
                     narrowest_format(values, restored, format, Format::kTf32)};
  if (run.is_literal != 0) {
    return 0;
  }
  run.has_restored = 1;
  return round_at_site(run, site, restored, unused) ? 0 : agreeing | restored;
}

template <bool kIsHalf>
Lanes lanes_that_agree(const Floats& values, const double* shadows) {
  return lanes_where([&](int lane) {
    const double value = values.lanes[lane];
    return is_near(value, shadows[lane], nearness_of(value, kIsHalf));
  });
}

}  // namespace

bool agrees(double value, double shadow, Format format) {
  return is_near(value, shadow, nearness_of(value, format == Format::kHalf));
}

void take_shadows(ExactRun& run, u32 line, Format format, const double* shadows, Lanes lanes,
                  Floats& values) {
  Lanes taken = format == Format::kHalf ? lanes_that_agree<true>(values, shadows)
                                        : lanes_that_agree<false>(values, shadows);
  if ((lanes & ~taken) != 0) {
    taken = judge_others(run, line, format, shadows, lanes, taken & lanes, values);
  }
  // The sign is that of the bits, which a trick may have changed.
  Floats signed_shadows;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    signed_shadows.lanes[lane] = std::copysign(shadows[lane], values.lanes[lane]);
  }
  set_shadows(values.lanes, signed_shadows.lanes, taken);
}

}  // namespace ptx
