#include "formats.h"

#include <algorithm>
#include <limits>

namespace ptx {
namespace {

constexpr u32 kByteNan = 0x7f;

// An e4m3's fields, read as a half's, give a value that is 2^8 too small.
float e4m3_to_float(u32 bits) {
  const u32 size = bits & 0x7f;
  const u32 half = (size == kByteNan ? 0x7fff : size << 7) | (bits & 0x80) << 8;
  return half_to_float(half) * 0x1p8f;
}

u32 narrow_to_byte(Format format, double value) {
  if (std::isnan(value)) {
    return kByteNan;
  }
  const int fraction_bits = format == Format::kE4m3 ? 3 : 2;
  const double size = std::min(std::fabs(value), largest_finite(format));
  const int least_exponent = std::ilogb(least_normal(format));
  const int exponent = std::ilogb(std::max(size, least_normal(format)));
  // The count of steps has the leading 1, which adds the 1 that the exponent's field lacks.
  const u32 steps = static_cast<u32>(std::rint(std::ldexp(size, fraction_bits - exponent)));
  const u32 fields = (static_cast<u32>(exponent - least_exponent) << fraction_bits) + steps;
  return fields | (std::signbit(value) ? 0x80 : 0);
}

u32 narrow_to_tf32(double value, Direction direction) {
  const u32 bits = bits_of(with_canonical_nan(rounded_to_odd(value)));
  const u32 addend = direction == Direction::kNearestAway ? 0x1000 : 0xfff + (bits >> 13 & 1);
  return (std::isnan(value) ? bits : bits + addend) & kTf32Bits;
}

u64 narrow_to_nearest(Format format, double value, Direction direction) {
  switch (format) {
    case Format::kFloat32:
      return bits_of(with_canonical_nan(static_cast<float>(value)));
    case Format::kHalf:
      return float_to_half(rounded_to_odd(value));
    case Format::kBfloat:
      return float_to_bfloat(rounded_to_odd(value));
    case Format::kTf32:
      return narrow_to_tf32(value, direction);
    case Format::kFloat64:
      return std::bit_cast<u64>(value);
    default:
      return narrow_to_byte(format, value);
  }
}

template <class Convert>
void convert_lanes(Floats& values, Convert convert) {
  for (int lane = 0; lane < kWarpSize; ++lane) {
    values.lanes[lane] = convert(lane);
  }
}

}  // namespace

double widen(Format format, u64 bits) {
  const u32 word = static_cast<u32>(bits);
  switch (format) {
    case Format::kFloat32:
      return float_of(word);
    case Format::kHalf:
      return half_to_float(word);
    case Format::kBfloat:
      return bfloat_to_float(word);
    case Format::kTf32:
      return float_of(word & kTf32Bits);
    case Format::kE4m3:
      return e4m3_to_float(word);
    case Format::kE5m2:
      return half_to_float(word << 8);
    default:
      return std::bit_cast<double>(bits);
  }
}

u64 narrow(Format format, double value, Direction direction) {
  const u64 nearest = narrow_to_nearest(format, value, direction);
  if (direction == Direction::kNearest || direction == Direction::kNearestAway) {
    return nearest;
  }
  const Direction outwards = std::signbit(value) ? Direction::kDown : Direction::kUp;
  const double size = std::fabs(widen(format, nearest));
  const u64 step = format == Format::kTf32 ? ~kTf32Bits + 1 : 1;
  if (direction == outwards) {
    return size < std::fabs(value) ? nearest + step : nearest;
  }
  return size > std::fabs(value) ? nearest - step : nearest;
}

double largest_finite(Format format) {
  switch (format) {
    case Format::kFloat32:
      return std::numeric_limits<float>::max();
    case Format::kHalf:
      return 65504;
    case Format::kBfloat:
      return 0x1.fep127;
    case Format::kTf32:
      return 0x1.ffcp127;
    case Format::kE4m3:
      return 448;
    case Format::kE5m2:
      return 57344;
    default:
      return std::numeric_limits<double>::max();
  }
}

double least_normal(Format format) {
  switch (format) {
    case Format::kHalf:
    case Format::kE5m2:
      return 0x1p-14;
    case Format::kE4m3:
      return 0x1p-6;
    case Format::kFloat64:
      return std::numeric_limits<double>::min();
    default:
      return 0x1p-126;
  }
}

void widen_lanes(const Word* word, Format format, int part, Floats& values) {
  const u32* bits = word->lanes;
  const int shift = 16 * part;
  switch (format) {
    case Format::kFloat32:
      return convert_lanes(values, [&](int lane) { return float_of(bits[lane]); });
    case Format::kTf32:
      return convert_lanes(values, [&](int lane) { return float_of(bits[lane] & kTf32Bits); });
    case Format::kHalf:
      return convert_lanes(values, [&](int lane) { return half_to_float(bits[lane] >> shift); });
    case Format::kBfloat:
      return convert_lanes(values, [&](int lane) { return bfloat_to_float(bits[lane] >> shift); });
    case Format::kFloat64:
      return convert_lanes(values, [&](int lane) { return get<double>(word, lane); });
    default:
      return convert_lanes(values, [&](int lane) { return widen(format, bits[lane] >> 8 * part); });
  }
}

void narrow_lanes(const Floats& values, Format format, Direction direction, Word* word) {
  const double* wide = values.lanes;
  const bool is_nearest = direction == Direction::kNearest;
  if (format == Format::kFloat64) {
    fill<double>(word, kAllLanes, [&](int lane) { return wide[lane]; });
  } else if (is_nearest && format == Format::kFloat32) {
    fill<float>(word, kAllLanes,
                [&](int lane) { return with_canonical_nan(static_cast<float>(wide[lane])); });
  } else if (is_nearest && format == Format::kHalf) {
    fill<u32>(word, kAllLanes, [&](int lane) { return float_to_half(rounded_to_odd(wide[lane])); });
  } else if (is_nearest && format == Format::kBfloat) {
    fill<u32>(word, kAllLanes,
              [&](int lane) { return float_to_bfloat(rounded_to_odd(wide[lane])); });
  } else {
    fill<u32>(word, kAllLanes,
              [&](int lane) { return static_cast<u32>(narrow(format, wide[lane], direction)); });
  }
}

}  // namespace ptx
